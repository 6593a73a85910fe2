package link

import (
	"context"
	"slices"

	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// Writer follows a site's writes over some links. During a handover, when no side
// can be relied on to take them, it returns an error beside its best answer.
func Writer(ctx context.Context, links []Spec, from site.Site) (w site.Writer, err error) {
	w.Site = from
	for rest := slices.Clone(links); ; {
		at := slices.IndexFunc(rest, func(l Spec) bool { return l.From.Home().Address() == w.Site.Home().Address() })
		if at < 0 {
			return w, err
		}
		d := state.Orient(ctx, rest[at])
		rest = slices.Delete(rest, at, at+1)
		if d.Turned {
			w.Site = d.From
		}
		w.Others = append(w.Others, d.To)
		if d.Last != nil {
			w.Planned = d.Last.Planned && (w.Planned || w.Turns == 0)
			w.Turns += d.Generation()
		}
		if d.Last != nil && d.Last.CutShort() {
			err = d.Unfinished()
		} else if d.Fenced {
			err = &pg.UserError{What: "a switchover has fenced site " + d.From.Name, Next: "let it end, or run it again; then try again"}
		}
	}
}
