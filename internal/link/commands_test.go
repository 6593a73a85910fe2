package link

import (
	"errors"
	"strings"
	"testing"

	"waybill/internal/link/state"
	"waybill/internal/pgtest"
)

func TestANodeDoesNotAnswerForTablesThatItLacks(t *testing.T) {
	p := newPair(t, accounts+"CREATE TABLE other AS SELECT 1 AS n")
	p.spec.Tables = []string{"accounts"}
	stop := startNode(t, p.spec)
	pgtest.Must(t, Wait(patient(t), p.spec))
	p.spec.Tables = []string{"accounts", "other"}
	if err := Once(patient(t), p.spec); err == nil || !strings.Contains(err.Error(), "other table patterns") {
		t.Fatal(err)
	}
	stop()
	p.once()
}

func TestWaitEndsWhenTheLinkIsDropped(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	ended := make(chan error, 1)
	go func() { ended <- Wait(patient(t), p.spec) }()
	p.target.Await("SELECT count(*) FROM waybill.job_request WHERE answer IS NULL", "1")
	p.target.Exec("BEGIN; LOCK waybill.job_request; DROP SCHEMA waybill CASCADE; COMMIT") // in the order of the asker's locks
	if err := <-ended; !errors.Is(err, state.ErrDropped) {
		t.Fatal(err)
	}
}

func TestOnceRecoversFromASlotThatIsLostDuringItsCopy(t *testing.T) {
	p := newPair(t, accounts)
	p.target.Exec("CREATE TABLE accounts (id serial PRIMARY KEY, balance int NOT NULL, note text)")
	holder := p.target.Session()
	holder.Exec("BEGIN; LOCK accounts IN SHARE MODE")
	ended := make(chan error, 1)
	go func() { ended <- Once(patient(t), p.spec) }()
	p.target.Await("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'accounts'::regclass AND NOT granted", "t")
	p.source.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()")
	p.source.Exec("UPDATE accounts SET balance = 0")
	holder.Exec("COMMIT")
	pgtest.Must(t, <-ended)
	pgtest.Equal(t, p.source, p.target)
}
