package demo

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"time"
)

const timersFile = `listen: 127.0.0.1:0
sites:
  app: ${APP}
topics:
  reminders:
    site: app
    subscriptions:
      mailer: {webhook: "%s/hook", secret: whsec_ZGVtbw==}
`

func deliverLater(s *stage) {
	arrivals := make(chan string, 16)
	hook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		select {
		case arrivals <- string(body):
		case <-r.Context().Done():
		}
	}))
	defer hook.Close()
	app := s.create(s.east, "app")
	s.file("timers.yaml", fmt.Sprintf(timersFile, hook.URL))
	s.waybill(0, "topic setup -c timers.yaml")

	s.say("One message is rolled back, one is cancelled, and one is due in two seconds. 20,000 more are due next month.")
	s.sql(app, `BEGIN; SELECT waybill.send('reminders', '{"order": 1}'); ROLLBACK`)
	s.sql(app, `SELECT waybill.send('reminders', '{"order": 2}', now() + '1 s', key => 'order-2')`)
	s.sql(app, `SELECT waybill.cancel('reminders', 'order-2')`)
	sent := time.Now()
	s.sql(app, `SELECT waybill.send('reminders', '{"order": 3}', now() + '2 s')`)
	s.sql(app, `SELECT count(waybill.send('reminders', to_jsonb(n), now() + '1 month')) FROM generate_series(1, 20000) n`)
	defer s.background("run -c timers.yaml")()
	if s.err != nil {
		return
	}
	select {
	case body := <-arrivals:
		s.check(body == `{"order": 3}` && time.Since(sent) >= 2*time.Second, "the webhook got %s after %.1f s", body, time.Since(sent).Seconds())
	case <-s.ctx.Done():
		s.fail(context.Cause(s.ctx))
	}
	s.await(app, "SELECT in_ledgers = 20000 AND in_outbox = 0 FROM waybill.topic_pending")
	s.check(len(arrivals) == 0, "nothing else came, and the 20,000 are packed in ledgers")
	s.waybill(0, "topic status -c timers.yaml")
}
