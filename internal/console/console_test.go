package console

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"waybill/internal/config"
	"waybill/internal/lease/leasetest"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/progress"
)

func TestOnlyItsOwnHostNamesAndOnlyReads(t *testing.T) {
	url, _ := serve(t, config.Console{Hosts: []string{"Waybill.example.com"}}, troubled())
	for host, want := range map[string]int{
		"": 200, "localhost:9": 200, "[::1]:7480": 200, "waybill.example.com:443": 200,
		"other.example.com": 403, "localhost.example.com": 403, "127.0.0.1.example.com": 403, "192.0.2.1": 403,
	} {
		for _, path := range []string{"/", "/main.js", "/api/status", "/api/history", "/metrics", "/healthz"} {
			if got, _ := (request{url: url + path, host: host}).send(t); got != want {
				t.Errorf("%s with Host %q: got %d, want %d", path, host, got, want)
			}
		}
	}
	if got, _ := (request{method: http.MethodPost, url: url + "/api/status"}).send(t); got != http.StatusMethodNotAllowed {
		t.Errorf("POST: got %d", got)
	}
}

func TestTokenOverTLS(t *testing.T) {
	certificate := leasetest.NewCertificate(t)
	url, _ := serve(t, config.Console{Token: "s3cret", CertFile: certificate.CertFile, KeyFile: certificate.KeyFile}, troubled())
	if !strings.HasPrefix(url, "https://") {
		t.Fatalf("it serves %s", url)
	}
	basic := func(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }
	for authorization, want := range map[string]int{
		"Bearer s3cret": 200, basic("anyone:s3cret"): 200, "": 401, "Bearer ": 401, "Bearer s3cre": 401, basic("s3cret:"): 401,
	} {
		for _, path := range []string{"/", "/api/status", "/metrics"} {
			got, body := request{url: url + path, authorization: authorization, tls: certificate.Client}.send(t)
			if got != want || strings.Contains(body, "s3cret") {
				t.Errorf("%s with %q: got %d, want %d", path, authorization, got, want)
			}
		}
	}
	if got, body := (request{url: url + "/healthz", tls: certificate.Client}).send(t); got != 200 || body != "ok\n" {
		t.Errorf("a probe got %d %q", got, body)
	}
}

func TestListenExplainsARefusal(t *testing.T) {
	url, _ := serve(t, config.Console{}, troubled())
	taken := strings.TrimPrefix(url, "http://")
	_, port, _ := strings.Cut(taken, ":")
	if _, err := listen(config.Console{Listen: taken}, sources{}); !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), "--listen") {
		t.Errorf("a taken address: %v", err)
	}
	// The port is taken, so nothing would listen off loopback even if the check were lost.
	for _, address := range []string{":" + port, "0.0.0.0:" + port} {
		if _, err := listen(config.Console{Listen: address}, sources{}); !strings.Contains(fmt.Sprint(err), "needs a token") {
			t.Errorf("%s without a token: %v", address, err)
		}
	}
}

func TestOnlyAHealthyStreamingLinkIsNoConcern(t *testing.T) {
	for _, c := range []struct {
		state  health.State
		health health.Health
		want   string
	}{
		{health.Streaming, health.Healthy, "[]"},
		{health.Streaming, health.Unverified, "[{link dr is unverified false}]"},
		{health.Paused, health.Healthy, "[{link dr is paused false}]"},
		{health.Blocked, health.Lagging, "[{link dr is blocked true}]"},
		{health.Recovering, health.Diverged, "[{link dr is diverged true}]"},
	} {
		if got := fmt.Sprint(Concerns(Status{Links: []health.Status{{Name: "dr", State: c.state, Health: c.health}}})); got != c.want {
			t.Errorf("%s and %s: got %s, want %s", c.state, c.health, got, c.want)
		}
	}
	remarked := health.Status{Name: "dr", State: health.Streaming, Health: health.Healthy, NotFollowed: []string{"the connection limit"}}
	if got := Concerns(Status{Links: []health.Status{remarked}}); len(got) != 1 || !strings.HasPrefix(got[0].What, "has 1 remark") {
		t.Errorf("of a healthy link it says %v", got)
	}
}

func TestHistoryKeepsAnHourAndShowsAnOutageAsAGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began, reads := time.Now(), 0
		w := newWatcher(t.Context(), sources{node: quietNode, links: []source[health.Status]{linkSource(func(context.Context) health.Status {
			reads++
			if since := time.Since(began); since < 90*time.Minute || since >= 91*time.Minute {
				return health.Status{Name: "dr", SafeTime: &began, Totals: health.Totals{RowsApplied: 100 * int64(since.Seconds())}}
			}
			return health.Status{Name: "dr", Health: health.Unavailable, TargetUnread: true}
		})}})
		defer w.close()
		for range 10 {
			w.status(pagePatience)
		}
		if reads != 1 {
			t.Errorf("ten requests at once asked the database %d times", reads)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Hour+time.Second)
		defer cancel()
		w.sample(ctx)
		rates := map[string]int{}
		for _, s := range w.history.all()["dr"] {
			if s.RowsPerSecond == nil {
				rates["unknown"]++
			} else {
				rates[fmt.Sprint(*s.RowsPerSecond)]++
			}
		}
		if got := fmt.Sprint(rates); got != "map[100:708 unknown:13]" {
			t.Errorf("samples by rate: %s", got)
		}
	})
}

func TestTheEndOfACopyIsNoBurst(t *testing.T) {
	h, now := newCharts(), time.Now()
	copying := func(rows int64) health.Status {
		return health.Status{Progress: &progress.Figures{Activity: progress.Copying, RowsDone: rows}}
	}
	copied := func(rows int64) health.Status {
		return health.Status{SafeTime: &now, Totals: health.Totals{RowsApplied: rows}}
	}
	var rates []float64
	for i, status := range []health.Status{{}, copying(0), copying(500), {}, copied(1_000_000), copied(1_000_007)} {
		h.add(now.Add(time.Duration(i)*time.Second), status)
		if rate := h.all()[""][i].RowsPerSecond; rate != nil {
			rates = append(rates, *rate)
		}
	}
	if got := fmt.Sprint(rates); got != "[500 7]" {
		t.Errorf("the rates are %s", got)
	}
}

func TestALinkThatHangsKeepsItsFactsAndHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began, diverged := time.Now(), healthyLink()
		diverged.Health, diverged.Lanes[0].Differences = health.Diverged, []state.Difference{{Table: "t", Missing: 1}}
		hanging := func(before health.Status) source[health.Status] {
			return linkSource(func(ctx context.Context) health.Status {
				if time.Since(began) > 0 {
					<-ctx.Done()
				}
				return before
			})
		}
		w := newWatcher(t.Context(), sources{node: quietNode, links: append(fixed(healthyLink()), hanging(diverged), hanging(healthyLink()))})
		defer w.close()
		var s Status
		for range 6 {
			asked := time.Now()
			if s = w.status(pagePatience); time.Since(asked) > pagePatience {
				t.Errorf("an answer took %s", time.Since(asked))
			}
			time.Sleep(1500 * time.Millisecond)
		}
		if got := fmt.Sprint(s.Links[0].Health, " ", s.Links[1].Health, " ", s.Links[2].Health); got != "healthy diverged unavailable" {
			t.Errorf("the links are %s", got)
		}
		if l := s.Links[1]; !l.KnownAt.Equal(began) || l.RowsApplied != diverged.RowsApplied || len(l.Lanes[0].Differences) != 1 || l.LagSeconds != nil {
			t.Errorf("what is left of the diverged link: %+v", l)
		}
	})
}
