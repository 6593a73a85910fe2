package demo

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	"waybill/internal/link/health"
)

const (
	firstParcels = 50_000

	runNode = "run --listen off"
)

func copyAndFollow(s *stage) {
	sh := &shop{east: database{"east", s.east.URL("shop")}, west: database{"west", s.west.URL("shop")}}
	s.shop = sh
	server := database{url: s.east.URL("postgres")}
	s.variables["EAST"], s.variables["WEST"] = server.url, s.west.URL("postgres")
	s.exec(server, "CREATE ROLE clerk LOGIN")
	s.exec(server, "CREATE DATABASE shop")
	s.exec(sh.east, shopSQL)
	sh.open(s)
	s.say("East holds a parcel service with %d parcels, and an application books more all the time.", firstParcels)
	s.say("West is a new server, with no database and no role of its own.")
	s.waybill(0, "init --from $EAST --to $WEST --all-databases")
	s.say(`We add "history: 7d" to the file's links.`)
	drafted, err := os.ReadFile(filepath.Join(s.dir, "waybill.yaml"))
	s.fail(err)
	s.fail(os.WriteFile(filepath.Join(s.dir, "waybill.yaml"), bytes.ReplaceAll(drafted, []byte("true}"), []byte("true, history: 7d}")), 0o600))
	sh.stopNode = s.background(runNode)
	s.unseen(0, "wait")
	sh.requireEqual(s)
	s.check(s.value(sh.west, "SELECT rolcanlogin FROM pg_roles WHERE rolname = 'clerk'") == "t", "west has the application's role")
}

func damageAndRepair(s *stage) {
	sh := s.shop
	s.say("Someone edits the replica by mistake. Lag stays at zero, so only a comparison can tell.")
	s.sql(sh.west, "UPDATE customer SET city = 'Atlantis' WHERE id = 1234")
	report := s.waybill(1, "verify shop")
	s.check(strings.Contains(report, "1234") && strings.Contains(report, "city"), "verify names the row and the column")
	s.waybill(0, "verify shop --repair")
	sh.requireEqual(s)
	s.waybill(0, "status shop")
}

func undoMistake(s *stage) {
	sh := s.shop
	s.say("A mistake reaches west within a second, like any other transaction. But west keeps the old rows.")
	before := s.digest(sh.east, "customer")
	s.sql(sh.east, "UPDATE customer SET city = 'Atlantis'")
	s.await(sh.west, "SELECT bool_and(city = 'Atlantis') FROM customer")
	_, marked, _ := strings.Cut(s.waybill(0, "history shop --large"), "!")
	id, _, _ := strings.Cut(strings.TrimSpace(marked), " ")
	s.waybill(0, "undo shop "+id+" --apply")
	s.check(s.digest(sh.east, "customer") == before, "east has every customer as before, and the application never stopped")
}

func migrate(s *stage) {
	sh := s.shop
	s.say("Schema changes need no step on the replica, even one that gives each row a random value.")
	s.sql(sh.east, "ALTER TABLE customer ADD token uuid NOT NULL DEFAULT gen_random_uuid()")
	s.sql(sh.east, "CREATE TABLE depot AS SELECT DISTINCT city FROM customer")
	s.sql(sh.east, "CREATE INDEX CONCURRENTLY scan_parcel ON scan (parcel)")
	sh.requireEqual(s, "depot")
	s.check(s.value(sh.west, "SELECT to_regclass('scan_parcel')") != "", "west has the new index")
}

func loseSlot(s *stage) {
	const slot = "FROM pg_replication_slots WHERE database = 'shop'"
	sh := s.shop
	s.say("Waybill stops, its slot is lost, and the changes that follow are in no stream.")
	sh.stopNode()
	s.await(sh.east, "SELECT NOT bool_or(active) "+slot)
	s.sql(sh.east, "SELECT pg_drop_replication_slot(slot_name) "+slot)
	s.sql(sh.east, "UPDATE parcel SET stage = 'delivered' WHERE id % 100 = 0")
	s.sql(sh.east, "DELETE FROM depot WHERE city = 'Oslo'")
	sh.stopNode = s.background(runNode)
	sh.requireEqual(s, "depot")

	var status struct{ Links [1]health.Status }
	s.fail(json.Unmarshal([]byte(s.unseen(0, "status shop --json")), &status))
	recovered := status.Links[0].RowsRecovered
	s.check(0 < recovered && recovered < firstParcels/2, "the recovery wrote only %d rows", recovered)
}

func switchOver(s *stage) {
	sh := s.shop
	s.say("The application's address lists both servers, with target_session_attrs=read-write. It goes on booking.")
	s.waybill(0, "switchover --dry-run")
	s.waybill(0, "switchover")
	sh.requireWriter(s, sh.west)
	s.say("That was the upgrade. East now follows west, so there is a way back.")
	s.waybill(0, "switchover --back")
	sh.requireWriter(s, sh.east)
	sh.requireEqual(s, "depot")
	sh.close()
	sh.stopNode()
	s.unseen(0, "drop --all")
}
