package health

import (
	"cmp"
	"slices"
	"time"
)

// Unanswered is the status of a link whose databases have not answered in time.
func (s Status) Unanswered(reason string) Status {
	silent := Status{
		Name: s.Name, From: s.From, To: s.To, State: Waiting, Health: Unavailable, Reason: reason, ReadAt: time.Now().UTC(),
		Ignored: s.Ignored, TargetUnread: true, SourceUnread: true, HistoryUnread: true,
	}
	for _, lane := range s.Lanes {
		silent.Lanes = append(silent.Lanes, Lane{From: lane.From, To: lane.To, State: Waiting, TargetUnread: true})
	}
	silent.SwitchoverObstacles = silent.switchoverObstacles()
	return silent
}

// Recalling fills in what a target that is away has stored, from the last status for which all of them answered.
// A difference does not go away with the database that has it.
func (s Status) Recalling(last Status) Status {
	if last.TargetUnread || s.From != last.From || len(s.Lanes) != len(last.Lanes) {
		return s
	}
	if s.asRead != nil && last.ReadAt.After(*s.KnownAt) {
		s = *s.asRead
	}
	if !s.TargetUnread {
		return s
	}
	s.asRead = new(s)
	s.KnownAt, s.TargetUnread = &last.ReadAt, false
	s.Totals, s.SafeTime, s.VerifiedAt = last.Totals, last.SafeTime, last.VerifiedAt
	s.NotFollowed, s.NotStreamed, s.Remarks, s.Ignored = last.NotFollowed, last.NotStreamed, last.Remarks, last.Ignored
	s.HistorySeconds, s.HistoryBytes, s.HistoryUnread = last.HistorySeconds, last.HistoryBytes, last.HistoryUnread
	s.RetainedWALLimit = cmp.Or(last.RetainedWALLimit, s.RetainedWALLimit)
	s.Lanes = slices.Clone(s.Lanes)
	for i, was := range last.Lanes {
		if lane := &s.Lanes[i]; lane.TargetUnread {
			lane.Cursor, lane.RowsApplied, lane.TargetUnread = was.Cursor, was.RowsApplied, false
			lane.LastShipTime, lane.VerifiedAt, lane.Differences = was.LastShipTime, was.VerifiedAt, was.Differences
		}
	}
	if last.Health == Diverged && s.Health != Diverged {
		s.Health, s.Reason = Diverged, s.Reason+"; when it last answered: "+last.Reason
	}
	s.SwitchoverObstacles = s.switchoverObstacles()
	return s
}
