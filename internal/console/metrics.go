package console

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"waybill/internal/lifecycle"
	"waybill/internal/link/health"
	"waybill/internal/node"
	"waybill/internal/progress"
	"waybill/internal/site"
	"waybill/internal/timers"
)

func metricsHandler(w *watcher) http.Handler {
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		stored := prometheus.NewRegistry()
		stored.MustRegister(statusCollector(w.status(scrapePatience)))
		promhttp.HandlerFor(prometheus.Gatherers{process, stored}, promhttp.HandlerOpts{}).ServeHTTP(out, r)
	})
}

// statusCollector exports a Status. A figure that is not known is left out,
// because a zero would read as good news, or as a counter's reset.
type statusCollector Status

// Describe sends nothing: which series exist depends on the status.
func (statusCollector) Describe(chan<- *prometheus.Desc) {}

func (s statusCollector) Collect(out chan<- prometheus.Metric) {
	root := series{out: out}
	for _, l := range s.Links {
		exportLink(root.of("link").with("link", l.Name), l)
	}
	for _, site := range s.Sites {
		exportSite(root.of("site").with("site", site.Name), site)
	}
	for _, g := range s.Groups {
		exportGroup(root.of("group").with("group", g.Name), g)
	}
	for _, t := range s.Topics {
		exportTopic(root.of("topic").with("topic", t.Name), t)
	}
	exportNode(root.of("node"), s.Node)
}

func exportLink(m series, l health.Status) {
	oneOf(m, "state", "What the link is doing.", l.State,
		health.Copying, health.Streaming, health.Waiting, health.Recovering, health.Paused, health.Blocked, health.Stopped)
	oneOf(m, "health", "How far the target can be trusted.", l.Health,
		health.Diverged, health.Unavailable, health.Lagging, health.Unverified, health.Healthy)
	if l.LagSeconds != nil {
		m.emit("lag_seconds", "How far the slowest available lane is behind.", prometheus.GaugeValue, *l.LagSeconds)
	}
	m.timestamp("safe", "Everything committed before this time is on the target.", l.SafeTime)
	m.timestamp("verified", "When the link was last verified.", l.VerifiedAt)
	if !l.SourceUnread {
		m.gauge("retained_wal_bytes", "WAL that the link's slots hold on the source.", l.RetainedWALBytes)
	}
	if l.RetainedWALLimit != nil {
		m.gauge("retained_wal_limit_bytes", "The most WAL that the link's slots may hold.", *l.RetainedWALLimit)
	}
	if l.FullestSlot != nil {
		m.gauge("retained_wal_percent", "How much of its limit the fullest of the link's slots holds.", *l.FullestSlot)
	}
	if !l.HistoryUnread && l.HistorySeconds > 0 {
		m.gauge("history_bytes", "The space that old rows take on the target.", l.HistoryBytes)
	}
	if l.Progress != nil {
		exportProgress(m.with("activity", string(l.Progress.Activity)), l.Progress)
	}
	m.gauge("switchover_obstacles", "Known reasons for which a switchover would refuse.", int64(len(l.SwitchoverObstacles)))
	if !l.TargetUnread {
		m.gauge("recoveries_pending", "Recoveries that are due or running.", l.RecoveriesPending)
		m.gauge("objects_not_followed", "Schema changes that the link could not repeat.", int64(len(l.NotFollowed)))
		m.counter("recoveries", "Recoveries completed.", l.Recoveries)
		m.counter("rows_recovered", "Rows written by recoveries.", l.RowsRecovered)
		m.counter("rows_saved", "Rows saved before they were overwritten or skipped.", l.RowsSaved)
		m.counter("rows_discarded", "Changes discarded.", l.RowsDiscarded)
		m.counter("rows_drifted", "Updates and deletes that found no row.", l.RowsDrifted)
	}
	if !l.TargetUnread && l.SafeTime != nil { // or the end of the first copy would look like a burst
		m.counter("rows_applied", "Rows of the first copy, and changes applied from the stream.", l.RowsApplied)
	}
	for _, lane := range l.Lanes {
		exportLane(m.of("lane").with("from", lane.From).with("to", lane.To), lane)
	}
}

func exportProgress(m series, p *progress.Figures) {
	m.gauge("progress_tables_done", "Tables that a copy, a recovery or a verification has finished.", p.TablesDone)
	m.gauge("progress_tables", "Tables that it has in all.", p.TablesTotal)
	m.gauge("progress_rows_done", "Rows that it has finished.", p.RowsDone)
	m.gauge("progress_rows", "Rows that it has in all; an estimate.", p.RowsTotal)
	if p.SecondsLeft != nil {
		m.gauge("progress_left_seconds", "The time that it has to go; an estimate.", int64(*p.SecondsLeft))
	}
}

func exportLane(m series, lane health.Lane) {
	m.flag("available", "1 if both of the lane's shards answer.", lane.Available)
	m.with("state", string(lane.State)).with("owner", lane.Owner).gauge("info", "The lane's state, and the node that owns it.", 1)
	m.timestamp("last_ship", "The source's time up to which the lane has shipped.", lane.LastShipTime)
	m.flag("reconnecting", "1 while a node is running, and does not have the lane.", lane.Reconnecting)
	if lane.Available {
		m.gauge("queued_changes", "Changes read and not yet applied.", lane.InQueue)
	}
	if lane.TargetUnread {
		return
	}
	if lane.LastShipTime != nil {
		m.counter("rows_applied", "Rows of the lane's first copy, and changes that it applied from the stream.", lane.RowsApplied)
	}
	var rows int64
	for _, d := range lane.Differences {
		rows += d.Missing + d.Extra + d.Changed
	}
	if lane.VerifiedAt != nil || rows > 0 {
		m.gauge("differing_rows", "Rows that the last verification found different and nothing has repaired.", rows)
	}
}

func exportSite(m series, s Site) {
	if s.Error != "" || len(s.Placements) == 0 {
		return
	}
	m.gauge("map_version", "The version of the site's shard map.", s.MapVersion)
	for _, p := range s.Placements {
		owned, moves := map[string]int64{}, map[site.Phase]int64{site.Copying: 0, site.Fenced: 0, site.Cleaning: 0}
		for _, r := range p.Ranges {
			owned[r.Shard]++
			if r.Move != nil {
				moves[r.Move.Phase]++
			}
		}
		m := m.with("placement", p.Name)
		for _, shard := range s.Shards {
			m.with("shard", shard.Name).gauge("ranges", "Ranges that a shard owns.", owned[shard.Name])
		}
		for phase, n := range moves {
			m.with("phase", string(phase)).gauge("moves", "Range moves under way. A fenced range takes no writes.", n)
		}
	}
}

func exportGroup(m series, g lifecycle.Status) {
	m.flag("healthy", "1 if every stage can be read, a pass has run and none is overdue, the last had no error, and no file is missing or damaged.", g.Healthy)
	m.flag("available", "1 if the group and all of its stages can be read.", g.Error == "" && !g.StageUnread())
	if g.Error != "" {
		return
	}
	m.flag("running", "1 during a migration pass.", g.Running)
	m.timestamp("last_run", "When the last pass ran.", g.LastRun)
	m.timestamp("next_run", "When the next pass is scheduled.", g.NextRun)
	m.gauge("last_run_errors", "Errors of the last pass.", int64(len(g.Errors)))
	if g.FaultsKnown() {
		m.gauge("faulty_files", "Cold and archive files that are missing or damaged.", int64(len(g.Faults)))
	}
	m.gauge("segments_retained", "Segments that the last pass had to leave.", int64(g.SegmentsRetained))
	m.gauge("series_gap_rows", "Rows that the last pass left because their series is not in the index.", g.SeriesGapRows)
	m.gauge("holds", "Holds that keep restored rows from ageing out.", int64(len(g.Holds)))
	if g.TotalsKnown() {
		m.counter("rows_moved", "Rows moved to a later stage.", g.RowsMoved)
		m.counter("segments_deleted", "Segments dropped from a stage.", g.SegmentsDeleted)
		m.counter("orphan_rows", "Orphans archived or discarded.", g.OrphanRows)
	}
	for _, stage := range g.Stages {
		if stage.Error == "" {
			exportStage(m.of("stage").with("stage", stage.Name), stage)
		}
	}
}

func exportStage(m series, stage lifecycle.StageStatus) {
	var rows, bytes int64
	segments := map[lifecycle.SegmentState]int64{
		lifecycle.Live: 0, lifecycle.Due: 0, lifecycle.Moving: 0, lifecycle.Retained: 0,
		lifecycle.Held: 0, lifecycle.Damaged: 0,
	}
	for _, segment := range stage.Segments {
		if segment.State != lifecycle.Gone {
			segments[segment.State]++
			rows, bytes = rows+segment.Rows, bytes+segment.Bytes
		}
	}
	for state, n := range segments {
		m.with("state", string(state)).gauge("segments", "Segments in a stage.", n)
	}
	m.gauge("rows", "Rows in a stage; an estimate unless it is cold.", rows)
	m.gauge("size_bytes", "The size of a stage.", bytes)
}

func exportTopic(m series, t timers.Status) {
	oneOf(m, "state", "What the topic is doing.", t.State, timers.Delivering, timers.Impaired, timers.Stopped, timers.NotSetUp, timers.Unavailable)
	m.flag("healthy", "1 if the topic is delivering, and no subscription is failing or has dead letters.", t.Healthy)
	if t.State == timers.Unavailable {
		return
	}
	m.gauge("ledgers", "Stored ledgers.", int64(t.Ledgers))
	m.gauge("first_ledger", "The number of the oldest ledger.", t.FirstLedger)
	m.gauge("ledger_bytes", "The size of the stored ledgers.", t.LedgerBytes)
	m.gauge("damaged_ledgers", "Ledgers that cannot be read.", int64(t.DamagedLedgers))
	m.gauge("outbox_rows", "Rows in the outbox.", t.OutboxRows)
	m.gauge("retained_wal_bytes", "WAL that the topic's slots hold.", t.RetainedWALBytes)
	for _, s := range t.Subscriptions {
		exportSubscription(m.of("subscription").with("subscription", s.Name), s)
	}
}

func exportSubscription(m series, s timers.SubscriptionStatus) {
	m.gauge("delayed_messages", "Messages that have yet to be delivered.", s.DelayedMessages)
	m.gauge("retrying_messages", "Delayed messages that have failed before.", s.Retrying)
	m.flag("failing", "1 if the latest attempt failed, and will be made again.", s.Failing)
	m.gauge("loaded_messages", "Tracker entries in the owner's memory.", s.LoadedMessages)
	m.gauge("dead_letters", "Messages that were given up on.", s.DeadLetters)
	m.gauge("buckets", "The tracker's buckets.", int64(s.Buckets))
	m.counter("delivered", "Messages delivered.", s.Delivered)
	m.counter("cancelled", "Messages cancelled.", s.Cancelled)
	m.counter("expired", "Messages discarded by retention.", s.Expired)
	m.counter("cleared", "Messages discarded by topic clear.", s.Cleared)
	m.counter("failed_attempts", "Attempts at delivery that failed.", s.FailedAttempts)
	m.counter("buckets_trimmed", "Buckets dropped because their ledgers were gone.", s.BucketsTrimmed)
	m.counter("buckets_merged", "Merges of neighbouring buckets.", s.BucketsMerged)
	m.counter("buckets_rebuilt", "Buckets rebuilt from their ledgers.", s.BucketsRebuilt)
	for _, span := range s.Due {
		m.with("within", span.Within).gauge("due_messages", "Delayed messages by due time; an estimate.", span.Messages)
	}
}

func exportNode(m series, n node.Status) {
	m.with("node", n.Name).gauge("info", "The name under which this node owns jobs.", 1)
	if n.Coordination != node.Locks {
		m.flag("etcd_available", "1 if this node can reach etcd.", n.Coordination == node.Etcd)
		m.gauge("members", "Live nodes, by etcd.", int64(len(n.Nodes)))
	}
	for _, job := range n.Jobs {
		m := m.with("id", job.ID) // Prometheus keeps the label job for itself
		oneOf(m, "job_state", "What this node is doing about a job.", job.State, node.Running, node.Retrying, node.Elsewhere)
		m.counter("job_restarts", "Failures of a job on this node.", job.Restarts)
	}
}
