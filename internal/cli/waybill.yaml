# Waybill's settings. In a value, ${NAME} or ${NAME:-default} is an environment
# variable. Relative paths start at this file's folder.

data_dir: ./waybill-data           # spool, saved rows, ledgers, archives, reports
listen: 127.0.0.1:7480             # the console and metrics of "waybill run", or off

# A site is one database, or several shards. An address is anything that libpq
# accepts. Keep passwords in ~/.pgpass or in variables.
sites:
  east: postgres://app@localhost:5432/shop
  west: postgres://app@localhost:5433/shop

  # north:
  #   shards:
  #     n1: postgres://app@north-1/shop
  #     n2: ${NORTH_2_URL}
  #   reference: [public.plans]    # written on n1, and copied to the others
  #   ids: interleave              # or keep, if the application sees to unique ids
  #   placements:                  # a table in no placement is on every shard
  #     customers:
  #       tables: [public.accounts, public.orders]
  #       hash: [customer_id]
  #     readings:
  #       tables: [public.readings]
  #       range: [k1 asc, k2 desc]
  #       starts: {n1: min, n2: [100, 50]}

# A link copies one site to another, and then follows it.
links:
  dr:
    from: east
    to: west
    # tables: ["public.*"]         # default: all
    # exclude_tables: ["*.tmp_*"]
    # create: false                # true makes the target's database, and keeps its roles in step
    # history: 7d                  # keep old rows this long, so that "waybill undo" can take a bad transaction back
    # consistency: shard           # or atomic, across the target's shards
    # max_retained_wal: 8GiB       # past this, give up the WAL and recover from the tables
    # queue_limit: 64MiB
    # max_rows_per_second: 0       # 0 is unlimited
    # verify_every: 1h
    # auto_repair: false

# A group moves time-partitioned rows to cheaper stages as they age.
# groups:
#   metrics:
#     catalog: measure             # or stream
#     tables: [public.samples]
#     fields: [value]
#     schedule: "@daily"
#     stages:
#       - {name: hot, site: east, segment: 1d, ttl: 7d}
#       - {name: cold, store: ./cold, segment: 30d}

# A topic delivers the messages of waybill.send() when they are due.
# topics:
#   reminders:
#     site: east
#     subscriptions:
#       mailer: {webhook: "http://127.0.0.1:9000/hook", secret: "${HOOK_SECRET}"}

# With etcd, several nodes share out the work. Without it, a second node stands by.
# etcd: [http://127.0.0.1:2379]

# A console that is not on loopback needs a token.
# console:
#   token: ${WAYBILL_TOKEN}
#   hosts: [waybill.example.com]
#   tls_cert: ./console.crt
#   tls_key: ./console.key
