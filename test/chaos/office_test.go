//go:build linux

package chaos

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"waybill/internal/pgtest"
	"waybill/test/proxy"
)

const readingsPerDay = 2000

// archive feeds the lifecycle group with days that are long overdue.
type archive struct {
	hot, warm *pgtest.DB
	days      int
	erased    []string // the readings' numbers
}

func newArchive(hot, warm *pgtest.DB) *archive {
	hot.Exec("CREATE TABLE reading (n int, at timestamptz, PRIMARY KEY (n, at)) PARTITION BY RANGE (at)")
	return &archive{hot: hot, warm: warm}
}

func (a *archive) addDay() {
	day := time.Date(2000, 1, 1+a.days, 0, 0, 0, 0, time.UTC)
	a.hot.Exec(fmt.Sprintf(`CREATE TABLE reading_day_%d PARTITION OF reading FOR VALUES FROM ('%s') TO ('%s');
		INSERT INTO reading SELECT %[1]d * %[4]d + i, '%[2]s'::timestamptz + i * interval '1 second' FROM generate_series(1, %[4]d) i`,
		a.days, day.Format(time.RFC3339), day.AddDate(0, 0, 1).Format(time.RFC3339), readingsPerDay))
	a.days++
}

// audit waits for the hot stage to empty. By then every reading must be in the warm one once, unless it was erased.
func (a *archive) audit() {
	a.hot.Await("SELECT count(*) FROM reading", "0")
	kept := fmt.Sprintf("SELECT n FROM generate_series(1, %d) n WHERE n <> ALL ('{%s}')", a.days*readingsPerDay, strings.Join(a.erased, ","))
	a.warm.Expect(fmt.Sprintf("(SELECT n FROM reading EXCEPT ALL %s) UNION ALL (%[1]s EXCEPT SELECT n FROM reading)", kept), "")
}

// mail sends delayed messages, each in a transaction with a row that records it.
type mail struct {
	sides    [2]*pgtest.DB // of a link
	writer   int           // the side that takes the writes, between handovers
	receiver *httptest.Server
	route    *proxy.Proxy // to the receiver
	sent     atomic.Int64

	mu        sync.Mutex
	delivered map[string]string // letters by their ids
}

func newMail(t *testing.T, front, back *pgtest.DB) *mail {
	front.Exec("CREATE TABLE letter (n int PRIMARY KEY, enclosure oid)")
	m := &mail{sides: [2]*pgtest.DB{front, back}, delivered: map[string]string{}}
	m.receiver = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var letter struct {
			N   int
			Due time.Time
		}
		if err := json.NewDecoder(r.Body).Decode(&letter); err != nil { // its sender was killed
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		if letter.N%5 == 0 {
			t.Errorf("letter %d came, and was rolled back", letter.N)
		}
		if early := time.Until(letter.Due); early > 0 {
			t.Errorf("letter %d came %s early", letter.N, early)
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		id, n := r.Header.Get("webhook-id"), strconv.Itoa(letter.N)
		if earlier, known := m.delivered[id]; known && earlier != n {
			t.Errorf("letters %s and %s both have id %s", earlier, n, id)
		}
		m.delivered[id] = n
	}))
	t.Cleanup(m.receiver.Close)
	m.route = routeTo(t, m.receiver.Listener.Addr().(*net.TCPAddr).Port)
	return m
}

// sender sends one letter each time it is called, some with a large object, and takes every fifth back before it commits.
// It stays with one side for as long as that takes its letters.
func (m *mail) sender() func() {
	db, other, n := m.sides[0].Session(), m.sides[1].Session(), 0
	return func() {
		n++
		sql := fmt.Sprintf(`SET TRANSACTION READ WRITE; -- the session may have begun behind a fence
			WITH recorded AS (INSERT INTO letter VALUES (%d, CASE WHEN %[1]d %% 16 = 0 THEN lo_from_bytea(0, 'with letter %[1]d') END)
			  RETURNING n, now() + n %% 20 * interval '100 ms' AS due)
			SELECT waybill.send('letters', to_jsonb(recorded), deliver_at => due) FROM recorded`, n)
		if n%5 == 0 {
			sql += "; SELECT 1 / 0"
		}
		if db.Try(sql) == nil {
			m.sent.Add(1)
		} else if n%5 != 0 {
			db, other = other, db
		}
	}
}

// audit wants every letter that the writer has delivered. Repeats are allowed, and so are letters that a failover left behind.
func (m *mail) audit(t *testing.T) {
	for _, sql := range []string{"TABLE letter", "SELECT oid, lo_get(oid) FROM pg_largeobject_metadata"} {
		pgtest.SameLines(t, m.sides[m.writer].Query(sql), m.sides[1-m.writer].Query(sql))
	}
	committed := m.sides[m.writer].Query("SELECT n FROM letter")
	pgtest.Eventually(t, func() error {
		m.mu.Lock()
		defer m.mu.Unlock()
		arrived := slices.Sorted(maps.Values(m.delivered))
		for _, n := range committed {
			if _, found := slices.BinarySearch(arrived, n); !found {
				return fmt.Errorf("letter %s has not been delivered", n)
			}
		}
		return nil
	})
}
