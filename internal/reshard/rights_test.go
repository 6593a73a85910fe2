package reshard

import (
	"testing"

	"waybill/internal/pgtest"
)

func TestAMoveRunsNoOwnersCodeAsASuperuser(t *testing.T) {
	s := newShop(t, false)
	for _, db := range s.dbs {
		db.Exec(pgtest.Hostile + `RESET ROLE;
			ALTER TABLE accounts OWNER TO hostile, ADD CHECK (ok(balance));
			ALTER TABLE visits ADD rank code;
			CREATE TRIGGER gone AFTER DELETE ON accounts FOR EACH ROW EXECUTE FUNCTION fire();
			ALTER TABLE accounts ENABLE ALWAYS TRIGGER gone`)
	}
	pgtest.Must(t, Split(t.Context(), s.site, at(50)))
	_, err := move(t.Context(), s.site, at(50), "e2", func(reached string) error {
		if reached == copied {
			return s.dbs["e1"].Try("UPDATE accounts SET note = 'late' WHERE customer = 60") // which the log must carry
		}
		return nil
	})
	pgtest.Must(t, err)
	s.dbs["e1"].Expect("SELECT max(customer) FROM accounts", "49")
	s.dbs["e2"].Expect("SELECT note FROM accounts WHERE customer = 60", "late")
	s.audit()
}
