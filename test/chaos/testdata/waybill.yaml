listen: 127.0.0.1:0

sites:
  east:
    shards: {e1: "${E1}", e2: "${E2}"}
    reference: [public.currency]
    ids: interleave
    placements:
      branches:
        tables: [public.account, public.entry, public.statement]
        range: [branch asc]
        starts: {e1: min, e2: [10]}
  west:
    shards: {w1: "${W1}", w2: "${W2}", w3: "${W3}"}
    placements:
      accounts:
        tables: [public.account, public.entry, public.statement]
        hash: [id]
  office: ${OFFICE}
  attic: ${ATTIC}
  front: ${FRONT}
  back: ${BACK}
  till: ${TILL}
  safe: ${SAFE}

links:
  bank: {from: east, to: west, queue_limit: 1MiB, verify_every: 1m, history: "${HISTORY}", consistency: "${CONSISTENCY}"}
  post: {from: front, to: back}
  shop: {from: till, to: safe, history: 1h}

groups:
  readings:
    catalog: stream
    tables: [public.reading]
    schedule: "@every 3s"
    stages:
      - {name: hot, site: office, segment: 1d, ttl: 7d}
      - {name: warm, site: attic, segment: 7d}

topics:
  letters:
    site: front
    subscriptions:
      reader: {webhook: "${HOOK}", timeout: 3s, secret: whsec_b25seSB0aGUgY2FtcGFpZ24gdXNlcyB0aGlz}
