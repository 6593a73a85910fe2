# The links of waybill.yaml that switch over together.
sites:
  front: ${FRONT}
  back: ${BACK}
  till: ${TILL}
  safe: ${SAFE}

links:
  post: {from: front, to: back}
  shop: {from: till, to: safe, history: 1h}
