package reader

import (
	"context"
	"time"

	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// maxTopicsPause bounds the deliveries that a failover repeats.
const maxTopicsPause = time.Minute

// followTopics has the standbys of the source's topics brought up to date: at once if thorough, and else in the background.
func (u *upkeep) followTopics(ctx context.Context, hasTopics, thorough bool) (problem error) {
	link := u.source.Link
	if u.source.Index != 0 || u.feed.borrowed {
		return nil
	}
	if !link.CarriesTopics(link.Row) {
		u.feed.noteTopics(ctx, nil)
		return nil
	}
	had := u.hasTopics // one more copy removes the standby of the last topic
	u.hasTopics = hasTopics
	switch {
	case thorough && u.hasTopics:
		problem = link.Topics.Copy(ctx, link.ID, link.From, link.To, nil)
		u.feed.noteTopics(ctx, problem)
	case u.hasTopics || had:
		task.Signal(u.feed.topics)
	default:
		u.feed.noteTopics(ctx, nil)
	}
	return problem
}

// noteTopics tells status how the last copy ended.
func (f *feed) noteTopics(ctx context.Context, err error) {
	if ctx.Err() != nil || state.Passing(err) {
		return
	}
	var text string
	if err != nil {
		text = err.Error()
	}
	for _, h := range f.lanes() {
		h.Lease.Note(state.TopicsNote, text)
	}
}

// copyTopics has a goroutine of its own, since a copy waits for the lanes.
func (f *feed) copyTopics(ctx context.Context) error {
	link := f.source.Link
	for logged := ""; ; {
		select {
		case <-f.topics:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		began, waited := time.Now(), time.Duration(0)
		err := link.Topics.Copy(ctx, link.ID, link.From, link.To, func(ctx context.Context) error {
			defer func(since time.Time) { waited += time.Since(since) }(time.Now())
			return link.AwaitShipped(ctx)
		})
		f.noteTopics(ctx, err)
		if err != nil && ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			f.source.Log.Warn("could not bring the target's standby of a topic up to date", "error", err)
		}
		if err := pg.Sleep(ctx, min(upkeepShare*(time.Since(began)-waited), maxTopicsPause)); err != nil {
			return err
		}
	}
}
