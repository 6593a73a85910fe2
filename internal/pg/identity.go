package pg

import (
	"context"
	"fmt"
)

// A dump or a template carries the identity's row into another database. So the
// row also says where it was written, by OIDs that a promotion and pg_upgrade keep.
// A template changes the database's, and a dump makes the tables in another order.
const (
	hereSQL = `jsonb_build_array((SELECT oid FROM pg_database WHERE datname = current_database()),
		'waybill.format'::regclass::oid, 'waybill.identity'::regclass::oid, 'waybill.marker'::regclass::oid)`

	birthplaceStep = `ALTER TABLE waybill.identity ADD birthplace jsonb; UPDATE waybill.identity SET birthplace = ` + hereSQL

	// to_jsonb also reads a row from before birthplaceStep, which counts as the original's.
	isCopySQL = `coalesce(to_jsonb(i) -> 'birthplace' <> ` + hereSQL + `, false)`
)

// Identity is the database's random id, which survives a promotion, an upgrade
// and a change of address. It is "" if Waybill has never written there.
//
// A database made from a dump or a template never has its original's identity,
// and gets a lasting one from its first Migrate. A physical copy does have it,
// since nothing tells that from a promoted standby: so whatever destroys must
// also go by a recorded address.
func Identity(ctx context.Context, q Querier) (id string, err error) {
	const sql = `SELECT CASE WHEN ` + isCopySQL + ` THEN 'copy of ' ELSE '' END || id FROM waybill.identity i`
	err = readTables(ctx, q, core, func() error { return q.QueryRow(ctx, sql, Once).Scan(&id) })
	if err != nil {
		return "", fmt.Errorf("read the database's identity: %w", err)
	}
	return id, nil
}

// renameCopySQL gives a copy an identity of its own. In an original it writes nothing.
const renameCopySQL = `DO $$ BEGIN IF (SELECT ` + isCopySQL + ` FROM waybill.identity i) THEN
	UPDATE waybill.identity i SET id = DEFAULT, birthplace = ` + hereSQL + ` WHERE ` + isCopySQL + `; END IF; END $$`
