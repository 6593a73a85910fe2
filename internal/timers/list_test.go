package timers

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"waybill/internal/pgtest"
	"waybill/internal/timers/sink"
)

// expectList compares each message's payload, state, attempts and error.
func (f *topic) expectList(sel Selection, limit int, want ...string) []Message {
	f.t.Helper()
	var listing Listing
	pgtest.Eventually(f.t, func() (err error) {
		listing, err = List(f.t.Context(), f.spec, sel, limit)
		pgtest.Must(f.t, err)
		var got []string
		for _, m := range listing.Messages {
			line := fmt.Sprint(string(m.Payload), " ", m.State)
			if m.Error != nil {
				line += fmt.Sprint(" ", m.Attempts, " ", *m.Error)
			}
			got = append(got, line)
		}
		if strings.Join(got, "\n") != strings.Join(want, "\n") {
			return fmt.Errorf("listed %q, want %q", got, want)
		}
		return nil
	})
	return listing.Messages
}

func TestOneMessageCanBeListedRetriedAndCleared(t *testing.T) {
	f := newTopic(t).setup()
	f.spec.Subscriptions[0].MaxAttempts = 2
	f.inbox.answerWith(func(_ context.Context, m sink.Message) error { return fmt.Errorf("no %s é", m.Key) })
	const send = "SELECT waybill.send('t', to_jsonb(n), now() + (n - 5) * interval '1 h', 'k' || n) FROM unnest('{%s}'::int[]) n"
	f.db.Exec(fmt.Sprintf(send, "1,2,3,4,7,9"))
	f.expectList(Selection{}, 2, "1 pending", "2 pending")
	stop := f.start()
	f.awaitHeld(2)
	if status := f.awaitReason("attempts of subscription main have failed"); status.State != Impaired {
		t.Errorf("%+v", status)
	}
	stop()
	f.db.Exec(fmt.Sprintf(send, "6,8"))
	dead := f.expectList(Selection{Dead: true}, 9, "1 dead 2 no k1 é", "2 dead 2 no k2 é", "3 dead 2 no k3 é", "4 dead 2 no k4 é")
	f.expectList(Selection{Key: new("k7")}, 9, "7 pending")

	f.inbox.answerWith(nil)
	f.start()
	for _, step := range []struct {
		do   func(context.Context, Spec, Selection) (int64, error)
		sel  Selection
		want int64
	}{
		{Retry, Selection{ID: &dead[0].ID}, 1},
		{Retry, Selection{Key: new("k7")}, 0},
		{Clear, Selection{ID: &dead[1].ID}, 1},
		{Clear, Selection{Key: new("k8")}, 1},
		{Clear, Selection{Key: new("")}, 0},
		{Clear, Selection{Key: new("k7"), Dead: true}, 0},
		{Clear, Selection{Lost: true}, 0},
		{Retry, Selection{Key: new("k3")}, 1},
	} {
		if n, err := step.do(t.Context(), f.spec, step.sel); n != step.want || err != nil {
			t.Errorf("%+v took %d messages: %v", step.sel, n, err)
		}
	}
	f.expectList(Selection{}, 3, "4 dead 2 no k4 é", "6 pending", "7 pending")
	if n, err := Clear(t.Context(), f.spec, Selection{Dead: true}); n != 1 || err != nil {
		t.Errorf("cleared %d dead letters: %v", n, err)
	}
	f.expectList(Selection{}, 9, "6 pending", "7 pending", "9 pending")
	f.await("health", func(s Status, main SubscriptionStatus) bool { return s.State == Delivering && main.Cleared == 3 })
	pgtest.SameLines(t, []string{"1", "3"}, f.inbox.payloads())
}

func TestOverdueMessagesAreNotHealthy(t *testing.T) {
	f := newTopic(t).setup()
	release := make(chan struct{})
	f.inbox.answerWith(func(context.Context, sink.Message) error { <-release; return nil })
	stop := f.standIn()
	f.sendLedger(sendSQL(1, 1, "-1 h") + sendSQL(2, 2, "1 h"))
	stop()
	f.db.Exec("UPDATE waybill.topic_ledger SET sealed = sealed - interval '1 min'")
	f.start()
	f.awaitReason("has had overdue messages for 1m")
	close(release)
	f.await("health", func(s Status, _ SubscriptionStatus) bool { return s.State == Delivering })
}
