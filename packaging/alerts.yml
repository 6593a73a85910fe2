# Prometheus rules for Waybill. Every node exports the same stored figures, so
# the rules on links, groups and topics take the worst across nodes.
groups:
  - name: waybill-links
    rules:
      - alert: WaybillLinkDiverged
        expr: max by (link) (waybill_link_health{health="diverged"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }}: the target differs from the source, or did when it last answered. See waybill status."
      - alert: WaybillLinkUnavailable
        # A link that is diverged too shows that as its health.
        expr: max by (link) (waybill_link_health{health="unavailable"}) == 1 or max by (link) (1 - waybill_lane_available) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} cannot reach a shard. waybill status names it."
      - alert: WaybillLinkHalted
        expr: max by (link, state) (waybill_link_state{state=~"blocked|stopped"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} is {{ $labels.state }}. waybill status gives the reason."
      - alert: WaybillLinkReconnects
        expr: min by (link, from, to) (waybill_lane_reconnecting * waybill_lane_available) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} reaches both sides, and cannot start shipping. waybill status gives the last error."
      - alert: WaybillLinkLagging
        expr: max by (link) (waybill_link_health{health="lagging"}) == 1 unless on (link) waybill_link_state{state="copying"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Link {{ $labels.link }} has been paused or behind for 30 minutes, in rows or in a topic's standby. See waybill status."
      - alert: WaybillLinkBehind
        expr: time() - min by (link) (waybill_link_safe_timestamp_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Link {{ $labels.link }}: a failover now could lose more than 5 minutes of commits. waybill status says why."
      - alert: WaybillLinkUnverified
        expr: max by (link) (waybill_link_health{health="unverified"}) == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "Link {{ $labels.link }} has been unverified for 6 hours. Run waybill verify."
      - alert: WaybillLinkRetainsWAL
        expr: max by (link) (waybill_link_retained_wal_percent) > 50
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Link {{ $labels.link }} holds over half of the WAL that it may. At the limit it gives that up, and must recover. See waybill status."
      - alert: WaybillLinkDrifts
        expr: max by (link) (increase(waybill_link_rows_drifted_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Link {{ $labels.link }} found rows missing on its target. Something else may write there. Run waybill verify."
      - alert: WaybillRangeFenced
        expr: max by (site, placement) (waybill_site_moves{phase="fenced"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A range of {{ $labels.placement }} on {{ $labels.site }} takes no writes. Run its waybill range move again."

  - name: waybill-groups-and-topics
    rules:
      - alert: WaybillGroupUnavailable
        expr: min by (group) (waybill_group_available) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} cannot read a stage. See waybill lifecycle status."
      - alert: WaybillGroupFilesFaulty
        expr: max by (group) (waybill_group_faulty_files) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Group {{ $labels.group }} has a missing or damaged file. waybill lifecycle verify names it."
      - alert: WaybillGroupRetainsSegments
        expr: max by (group) (waybill_group_segments_retained + waybill_group_last_run_errors) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }}: the last pass left work undone. See waybill lifecycle status."
      - alert: WaybillGroupUnhealthy
        # Longer than a daily schedule, since a new group is not healthy before its first run.
        expr: max by (group) (waybill_group_healthy) == 0
        for: 26h
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} has had no clean run for over a day. See waybill lifecycle status."
      - alert: WaybillTopicNotDelivering
        expr: max by (topic) (waybill_topic_state{state="delivering"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Topic {{ $labels.topic }} is stopped or impaired. waybill topic status gives the reason."
      - alert: WaybillDeliveriesFail
        expr: max by (topic, subscription) (waybill_subscription_failing) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Subscription {{ $labels.subscription }} of {{ $labels.topic }} is failing. waybill topic list gives the errors."
      - alert: WaybillMessagesOverdue
        expr: max by (topic, subscription) (waybill_subscription_due_messages{within="overdue"}) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Subscription {{ $labels.subscription }} of {{ $labels.topic }} is over 1,000 messages behind. Check its sink."
      - alert: WaybillDeadLetters
        expr: max by (topic, subscription) (waybill_subscription_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: "Subscription {{ $labels.subscription }} of {{ $labels.topic }} has dead letters. Mend its sink, then run waybill topic retry."

  - name: waybill-nodes
    rules:
      - alert: WaybillNoNode
        expr: absent(waybill_node_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No Waybill node answers. Nothing is shipped, and nothing limits the WAL that its slots hold. Start one."
      - alert: WaybillJobFailing
        expr: increase(waybill_node_job_restarts_total[10m]) > 3
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.id }} keeps failing on {{ $labels.instance }}. Its log has the error."
      - alert: WaybillEtcdUnreachable
        expr: waybill_node_etcd_available == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd. Its jobs go on, and are not rebalanced. Its log has the error."
