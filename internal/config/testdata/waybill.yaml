data_dir: ./data                   # spool and saved rows
listen: 127.0.0.1:7480
etcd: [http://127.0.0.1:2379]

sites:
  east:
    shards:
      e2: postgres://app:hunter2@east-1/shop
      e1: ${EAST_URL:-postgres://app@east-2/shop}
    placements:
      readings:
        tables: [public.readings]
        range: [k1 asc, k2 desc]
        starts: {e2: min, e1: [100, 50]}
      customers:
        tables: [public.accounts, public.orders]
        hash: [customer_id]
  west: postgres://app@west/shop

links:
  dr:
    from: east
    to: west
    tables: ["public.*"]
    consistency: atomic
    max_retained_wal: 8GiB
    queue_limit: 64MiB
    max_rows_per_second: 5000
    verify_every: 1d12h
    auto_repair: true
