rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: two nodes raise one alert, and a short outage none
    interval: 1m
    input_series:
      - {series: 'waybill_link_health{link="dr", health="diverged", instance="a"}', values: 0x4 1x10}
      - {series: 'waybill_link_health{link="dr", health="diverged", instance="b"}', values: 0x4 1x10}
      - {series: 'waybill_link_health{link="dr", health="unavailable", instance="a"}', values: 0 1 1 0x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: WaybillLinkDiverged}
      - {eval_time: 2m, alertname: WaybillLinkUnavailable}
      - eval_time: 6m
        alertname: WaybillLinkDiverged
        exp_alerts:
          - exp_labels: {link: dr, severity: critical}
            exp_annotations: {summary: "Link dr: the target differs from the source, or did when it last answered. See waybill status."}

  - name: a safe time that stands still
    interval: 1m
    input_series:
      - {series: 'waybill_link_safe_timestamp_seconds{link="stuck"}', values: 0x20}
      - {series: 'waybill_link_safe_timestamp_seconds{link="moving"}', values: 0+60x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: WaybillLinkBehind
        exp_alerts:
          - exp_labels: {link: stuck, severity: warning}
            exp_annotations: {summary: "Link stuck: a failover now could lose more than 5 minutes of commits. waybill status says why."}

  - name: the last node goes away
    interval: 1m
    input_series:
      - {series: 'waybill_node_info{node="a"}', values: 1x5 stale}
    alert_rule_test:
      - {eval_time: 5m, alertname: WaybillNoNode}
      - eval_time: 10m
        alertname: WaybillNoNode
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No Waybill node answers. Nothing is shipped, and nothing limits the WAL that its slots hold. Start one."}

  - name: retained WAL goes by each link's own limit, and a diverged link can be unavailable too
    interval: 1m
    input_series:
      - {series: 'waybill_link_retained_wal_percent{link="small"}', values: 60x20}
      - {series: 'waybill_link_retained_wal_percent{link="large"}', values: 7x20}
      - {series: 'waybill_link_health{link="small", health="unavailable"}', values: 0x20}
      - {series: 'waybill_lane_available{link="small", from="e", to="w"}', values: 0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: WaybillLinkRetainsWAL
        exp_alerts:
          - exp_labels: {link: small, severity: warning}
            exp_annotations: {summary: "Link small holds over half of the WAL that it may. At the limit it gives that up, and must recover. See waybill status."}
      - eval_time: 5m
        alertname: WaybillLinkUnavailable
        exp_alerts:
          - exp_labels: {link: small, severity: critical}
            exp_annotations: {summary: "Link small cannot reach a shard. waybill status names it."}
