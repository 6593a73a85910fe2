package link

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"waybill/internal/fault"
	"waybill/internal/link/handover"
	"waybill/internal/link/health"
	"waybill/internal/pgtest"
)

func TestFailoverAndRejoin(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.SourceInstall(t))
	p := pairOf(t, pgtest.NewDB(t, server), pgtest.Target(t), ledgerSchema+"; CREATE SEQUENCE small MAXVALUE 500; SELECT nextval('small')")
	p.spec.Name = "dr"
	began := time.Now()
	p.once()
	shipped := time.Now()
	p.source.Exec("INSERT INTO entry (note) VALUES ('unshipped'); UPDATE entry SET note = 'changed too late' WHERE id = 1; DELETE FROM audit WHERE entry = 2")
	file := p.source.Value("SELECT pg_relation_filenode('entry'), xmin FROM entry WHERE id = 3")
	pgtest.Must(t, server.Stop())

	for _, step := range []string{"decided", "stopped", "opened"} {
		if _, err := handover.Failover(killedAt(t, step), p.spec, handover.FailoverOptions{SequenceMargin: 1000}); !errors.Is(err, fault.ErrKilled) {
			t.Fatalf("%s: %v", step, err)
		}
	}
	for range 2 { // it does not fail back to a source that has not rejoined
		result, err := handover.Failover(patient(t), p.spec, handover.FailoverOptions{SequenceMargin: 1000})
		pgtest.Must(t, err)
		if result.To != "target" || result.Fenced || result.SafeTime == nil || result.SafeTime.Before(began) || result.SafeTime.After(shipped) {
			t.Fatalf("got %s", asJSON(result))
		}
	}
	back := p.turn()
	back.source.Expect(addEntry+" RETURNING id BETWEEN 1020 AND 1022", "t")
	back.source.Expect("SELECT nextval('small') BETWEEN 100 AND 500", "t")
	back.source.Exec("ALTER TABLE entry ADD amount int; CREATE TABLE newcomer AS SELECT 1 AS n")
	if status := health.Of(t.Context(), p.spec); status.From != "target" || status.Health != health.Unavailable {
		t.Fatalf("status is %s", asJSON(status))
	}

	pgtest.Must(t, server.Start(t.Context()))
	p.source.Exec("INSERT INTO entry (note) VALUES ('split brain')")
	for _, step := range []string{"forked", "started"} {
		if err := Once(killedAt(t, step), p.spec); !errors.Is(err, fault.ErrKilled) || !fenced(p.source) {
			t.Fatalf("%s: %v", step, err)
		}
	}
	back.follows()
	saved := pgtest.SavedRows(t, p.spec.DataDir)
	for _, lost := range []string{"unshipped", "changed too late", "split brain"} {
		if !strings.Contains(saved, lost) {
			t.Errorf("%q was not saved:\n%s", lost, saved)
		}
	}
	p.source.Expect("SELECT pg_relation_filenode('entry'), xmin FROM entry WHERE id = 3", file)
	back.switchOver().follows()
}

func TestRunningNodeBringsTheOldSourceBack(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.SourceInstall(t))
	p := pairOf(t, pgtest.NewDB(t, server), pgtest.Target(t), ledgerSchema)
	startNode(t, p.spec)
	p.wait()
	pgtest.Must(t, server.Stop())
	_, err := handover.Failover(patient(t), p.spec, handover.FailoverOptions{SequenceMargin: 10})
	pgtest.Must(t, err)
	back := p.turn()
	back.source.Exec(addEntry)
	pgtest.Must(t, server.Start(t.Context()))
	back.wait()
	back.follows()
}

func TestAFailoverBesideARunningNodeCanBeRunTwice(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.spec.Name = "dr"
	identity := "SELECT id FROM waybill.identity"
	startNode(t, p.spec)
	p.wait()
	before := p.source.Value(identity)
	failOver := func(ctx context.Context, back bool) handover.FailedOver {
		result, err := handover.Failover(ctx, p.spec, handover.FailoverOptions{Back: back})
		pgtest.Must(t, err)
		return result
	}
	failOver(after(t, "stopped", func() error { // until the node has seen the link end, and wants to rejoin
		p.target.Await(waitingForAnAdvisoryLock, "1")
		return nil
	}), false)
	back := p.turn()
	back.wait()
	back.follows()
	p.source.Expect(identity, before)

	p.target.Await("SELECT phase FROM waybill.handover", "joined")
	if result := failOver(patient(t), false); !result.Already || fenced(p.target) {
		t.Fatalf("the second failover took the writes back: %s", asJSON(result))
	}
	failOver(patient(t), true)
	p.wait()
	p.follows()
}

func TestAnOldSourceThatIsRestoredFromBeforeTheSwitchoverRejoins(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.SourceInstall(t))
	p := pairOf(t, pgtest.NewDB(t, server), pgtest.Target(t), ledgerSchema)
	p.spec.Name = "dr"
	p.once()
	backup := filepath.Join(server.Dir, "backup")
	pgtest.Must(t, errors.Join(server.Stop(), server.Run(t.Context(), "/bin/cp", "-Rp", server.Data(), backup), server.Start(t.Context())))
	startNode(t, p.spec)
	p.wait()
	back := p.switchOver()
	back.follows()
	pgtest.Must(t, errors.Join(server.Stop(), os.RemoveAll(server.Data()), os.Rename(backup, server.Data()), server.Start(t.Context())))
	p.source.Await("SELECT to_regclass('waybill.handover') IS NOT NULL", "t")
	p.source.Await("SELECT count(*) FROM waybill.handover", "1")
	back.follows()
}

func TestARenamedLinkDoesNotWriteToTheSideThatTookOver(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.spec.Name = "dr"
	p.once()
	_, err := handover.Failover(patient(t), p.spec, handover.FailoverOptions{})
	pgtest.Must(t, err)
	_, err = handover.Failover(patient(t), p.spec, handover.FailoverOptions{Back: true})
	failsWith(t, err, "does not follow")
	p.spec.Name, p.spec.Tables, p.spec.Adopt = "renamed", []string{"public.*"}, true
	failsWith(t, Once(patient(t), p.spec), "has taken over the writes")
}

func TestFailoverFencesASourceThatAnswers(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.once()
	if err := p.trySwitch(killedAt(t, "prepared")); !errors.Is(err, fault.ErrKilled) {
		t.Fatal(err)
	}
	pgtest.Eventually(t, func() error { // each run tries the fence for only three seconds
		result, err := handover.Failover(patient(t), p.spec, handover.FailoverOptions{})
		if pgtest.Must(t, err); !result.Fenced {
			return errors.New("got " + asJSON(result))
		}
		return nil
	})
	if !fenced(p.source) {
		t.Fatal("the old source takes writes")
	}
	p.target.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
	p.dropLeavesNothing()
}

func TestReplacedSourceGetsAFirstCopy(t *testing.T) {
	t.Parallel()
	p := pairOf(t, pgtest.Target(t), pgtest.Target(t), ledgerSchema)
	p.spec.Name = "dr"
	p.once()
	_, err := handover.Failover(patient(t), p.spec, handover.FailoverOptions{})
	pgtest.Must(t, err)
	admin := pgtest.Open(t, p.source.Server, "postgres")
	admin.Exec("DROP DATABASE " + p.source.Name + " WITH (FORCE)")
	admin.Exec("CREATE DATABASE " + p.source.Name + " TEMPLATE template0")
	back := p.turn()
	back.once()
	back.switchOver().follows()
}
