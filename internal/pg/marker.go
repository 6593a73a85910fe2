package pg

// Origin says where the rows of one of Waybill's own transactions came from:
// the Identity of a source shard, or OriginMove.
type Origin string

// OriginMove marks a range move's copy and clean-up, which a link that follows the range does not ship.
const OriginMove Origin = "move"

// OriginTopic marks work on the standby of a topic, which must pass a fence.
const OriginTopic Origin = "topic"

// MarkerTable is the table that MarkSQL writes to.
var MarkerTable = Name{"waybill", "marker"}

// MarkSQL must be the first write of a transaction in which Waybill changes
// users' rows, so that capture can tell an echo from an application's write.
// Each session has its own row, so writers never wait for one another.
func (o Origin) MarkSQL() string {
	return "INSERT INTO waybill.marker VALUES (pg_backend_pid(), " + Literal(string(o)) +
		") ON CONFLICT (pid) DO UPDATE SET origin = excluded.origin"
}
