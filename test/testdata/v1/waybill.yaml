listen: "off"
sites:
  east:
    shards: {e1: "${E1}", e2: "${E2}"}
    placements:
      tenants: {tables: [public.orders], range: [tenant], starts: {e1: min, e2: [100]}}
  west: ${WEST}
links:
  dr: {from: east, to: west}
topics:
  mail:
    site: east
    subscriptions:
      mailer: {webhook: "${HOOK}", max_attempts: 1}
