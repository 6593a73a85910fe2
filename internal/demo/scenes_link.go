package demo

import (
	"encoding/json"
	"strconv"
	"strings"

	"waybill/internal/link/health"
	"waybill/internal/pg"
)

const (
	eastToWest = " --from $EAST --to $WEST"
	westToEast = " --from $WEST --to $EAST"

	firstParcels = 50_000
)

func copyAndFollow(s *stage) {
	sh := &shop{east: s.create(s.east, "east"), west: s.create(s.west, "west")}
	s.shop = sh
	s.exec(sh.east, shopSQL)
	sh.open(s)
	s.say("East holds a parcel service with %d parcels, and an application books more all the time. West is empty.", firstParcels)
	sh.stopSync = s.background("sync" + eastToWest)
	s.waybill(0, "wait"+eastToWest)
	sh.requireEqual(s)
}

func damageAndRepair(s *stage) {
	sh := s.shop
	s.say("Someone edits the replica by mistake. Lag stays at zero, so only a comparison can tell.")
	s.sql(sh.west, "UPDATE customer SET city = 'Atlantis' WHERE id = 1234")
	report := s.waybill(1, "verify"+eastToWest)
	s.check(strings.Contains(report, "1234") && strings.Contains(report, "city"), "verify names the row and the column")
	s.waybill(0, "verify --repair"+eastToWest)
	sh.requireEqual(s)
	s.waybill(0, "status"+eastToWest)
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
	const slot = "FROM pg_replication_slots WHERE database = 'east'"
	sh := s.shop
	s.say("Waybill stops, its slot is lost, and the changes that follow are in no stream.")
	sh.stopSync()
	s.await(sh.east, "SELECT NOT bool_or(active) "+slot)
	s.sql(sh.east, "SELECT pg_drop_replication_slot(slot_name) "+slot)
	s.sql(sh.east, "UPDATE parcel SET stage = 'delivered' WHERE id % 100 = 0")
	s.sql(sh.east, "DELETE FROM depot WHERE city = 'Oslo'")
	sh.stopSync = s.background("sync" + eastToWest)
	sh.requireEqual(s, "depot")

	var status struct{ Links [1]health.Status }
	s.fail(json.Unmarshal([]byte(s.unseen(0, "status --json"+eastToWest)), &status))
	recovered := status.Links[0].RowsRecovered
	s.check(0 < recovered && recovered < firstParcels/2, "the recovery wrote only %d rows", recovered)
}

func switchOver(s *stage) {
	sh := s.shop
	s.say("West takes over, while the application still writes to east.")
	s.waybill(0, "switchover"+eastToWest)
	sh.stopSync()
	s.check(pg.Code(sh.awaitError(s)) != "", "east now refuses the application's writes")
	sh.paused(func() {
		s.check(s.value(sh.west, "SELECT count(*) FROM parcel") == strconv.Itoa(firstParcels+sh.booked),
			"west has all %d parcels that the application was told were booked", sh.booked)
	})
	s.sql(sh.west, "INSERT INTO parcel (sender, weight_kg) VALUES (1, 2.5)")
	s.waybill(0, "sync --once"+westToEast)
	s.check(sh.equal(s, "depot"), "east follows west")
	s.unseen(0, "drop"+westToEast)
}
