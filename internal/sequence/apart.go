package sequence

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

// Two shards' copies of a sequence stay apart if they count in the same steps from different remainders. Nothing is
// stored about that but the sequences themselves, so any process can go on where another was killed.

// counter is one shard's copy of a sequence.
type counter struct {
	Position
	shard int
}

func (s Position) stride() int64 { return max(s.Increment, -s.Increment) }

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return max(a, -a)
}

func remainder(value, stride int64) int64 { return (value%stride + stride) % stride }

// apart reports that two sequences will never give out the same value.
func (s Position) apart(other Position) bool {
	common := gcd(s.Increment, other.Increment)
	return s.max < other.min || other.max < s.min || remainder(s.Last, common) != remainder(other.Last, common)
}

// divide picks copies that are apart from one another, earlier ones first, and returns the rest too.
func divide(copies []counter) (kept, rest []counter) {
	for _, c := range copies {
		if slices.ContainsFunc(kept, func(k counter) bool { return !k.apart(c.Position) }) {
			rest = append(rest, c)
		} else {
			kept = append(kept, c)
		}
	}
	return kept, rest
}

// spacing is the least distance that the copies keep. So an application that takes a block of ids for each value keeps its room.
func spacing(kept []counter) (gap int64) {
	for _, c := range kept {
		gap = gcd(gcd(gap, c.Increment), remainder(c.Last, c.stride())-remainder(kept[0].Last, kept[0].stride()))
	}
	return gap
}

// widened is a stride that keeps each copy among its own values, and has room for this many.
func widened(kept []counter, copies int) int64 {
	stride := int64(1)
	for _, c := range kept {
		stride *= c.stride() / gcd(stride, c.Increment)
	}
	for stride/spacing(kept) < int64(copies) {
		stride *= 2
	}
	return stride
}

// vacancy is a remainder that none of the copies has, all of which have one stride.
func vacancy(kept []counter, gap int64) int64 {
	stride := kept[0].stride()
	free := remainder(kept[0].Last, stride)
	for slices.ContainsFunc(kept, func(c counter) bool { return remainder(c.Last, stride) == free }) {
		free = (free + gap) % stride
	}
	return free
}

// ReadShared reads the sequences that every shard of a site would draw from: those that serve a placed table, or no table.
// A function may call any that no column owns, so those count too where that costs no refusal.
func ReadShared(ctx context.Context, conn *pgx.Conn, m *site.Map, ids site.IDs) ([]Position, error) {
	found, err := readSequences(ctx, conn, func(_ pg.Name, owner string, tables []string) bool {
		return len(tables) == 0 || owner == "" && ids == site.Interleave ||
			servesAny(tables, func(_, root pg.Name) bool { return m.Placed(root) != nil })
	})
	return slices.DeleteFunc(found, func(s Position) bool { return s.Cycle || !s.settable }), err
}

// readOverlapping returns every shard's copy of each shared sequence that is not apart on all of them.
func readOverlapping(ctx context.Context, s site.Site) ([][]counter, error) {
	if len(s.Shards) == 1 || len(s.Placements) == 0 || s.IDs == site.Keep {
		return nil, nil
	}
	byShard := make([][]Position, len(s.Shards))
	err := errors.Join(task.Each(s.Shards, func(i int, shard pg.Endpoint) error {
		return shard.Briefly(ctx, func(conn *pgx.Conn) error {
			m, err := site.ReadMap(ctx, conn, s)
			if errors.Is(err, site.ErrNoMap) {
				return nil // it is new, and owns nothing
			}
			if err == nil {
				byShard[i], err = ReadShared(ctx, conn, m, s.IDs)
			}
			return err
		})
	})...)
	byName := map[string][]counter{}
	for shard, positions := range byShard {
		for _, p := range positions {
			byName[p.Name.String()] = append(byName[p.Name.String()], counter{p, shard})
		}
	}
	var overlapping [][]counter
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		if _, rest := divide(byName[name]); len(rest) > 0 {
			overlapping = append(overlapping, byName[name])
		}
	}
	return overlapping, err
}

// Overlaps names the sequences from which two shards would give out the same id, unless the site leaves ids to its application.
func Overlaps(ctx context.Context, s site.Site) ([]pg.Finding, error) {
	overlapping, err := readOverlapping(ctx, s)
	var found []pg.Finding
	for _, copies := range overlapping {
		kept, rest := divide(copies)
		for _, c := range rest {
			rival := kept[slices.IndexFunc(kept, func(k counter) bool { return !k.apart(c.Position) })]
			f := pg.Finding{
				Kind: pg.KindSequence, Name: c.Name.String(), Shard: s.Shards[c.shard].Name,
				Detail: "it gives out the same ids as on " + s.Shards[rival.shard].Name,
			}
			if s.IDs == site.Interleave {
				f.Fix = s.Command("range", "setup", s.Name)
			} else {
				f.Detail += "; " + Choice(s)
			}
			found = append(found, f)
		}
	}
	return found, err
}

// Choice says how to decide about a site's ids.
func Choice(s site.Site) string {
	return "give site " + s.Name + " ids: interleave, or ids: keep if the application sees to unique ids itself"
}

// RequireChoice fails if ids would collide, and the site says nothing about them.
func RequireChoice(ctx context.Context, s site.Site) error {
	if s.IDs != "" {
		return nil
	}
	overlapping, err := readOverlapping(ctx, s)
	if err != nil || len(overlapping) == 0 {
		return err
	}
	var names []string
	for _, copies := range overlapping {
		names = append(names, copies[0].Name.String())
	}
	return &pg.UserError{What: "two shards would give out the same ids, from sequence " + strings.Join(names, ", "), Next: Choice(s)}
}

// Interleave sets a site's sequences apart, if it has chosen that. It changes only those that are not.
func Interleave(ctx context.Context, s site.Site) error {
	if s.IDs != site.Interleave {
		return nil
	}
	if overlapping, err := readOverlapping(ctx, s); err != nil || len(overlapping) == 0 {
		return err
	}
	conns := make([]*pgx.Conn, len(s.Shards))
	for i, shard := range s.Shards {
		conn, err := shard.Connect(ctx)
		if err != nil {
			return err
		}
		defer pg.Close(conn)
		conns[i] = conn
		// On every shard, so that a process which has lost its turn has lost its session there too.
		if _, err := conn.Exec(ctx, "SELECT pg_advisory_lock($1, 3)", pg.LockShardMap); err != nil {
			return err
		}
	}
	overlapping, err := readOverlapping(ctx, s)
	if err != nil {
		return err
	}
	for _, copies := range overlapping {
		if err := interleave(ctx, conns, copies); err != nil {
			return fmt.Errorf("interleave sequence %s of site %s: %w", copies[0].Name, s.Name, err)
		}
	}
	return nil
}

// interleave is safe while the copies that are apart already are in use: each keeps to its own values throughout.
func interleave(ctx context.Context, conns []*pgx.Conn, copies []counter) (err error) {
	kept, rest := divide(copies)
	stride, gap := widened(kept, len(copies)), spacing(kept)
	slog.Info("interleaving a sequence", "sequence", copies[0].Name, "increment", stride)
	for i, c := range kept {
		if kept[i], err = restride(ctx, conns[c.shard], c, stride, furthest(copies), nil); err != nil {
			return err
		}
	}
	for _, c := range rest {
		placed, err := restride(ctx, conns[c.shard], c, stride, furthest(slices.Concat(copies, kept)), new(vacancy(kept, gap)))
		if err != nil {
			return err
		}
		kept = append(kept, placed)
	}
	for _, c := range kept { // past what the others have used meanwhile
		if err := Pass(ctx, conns[c.shard], []Position{furthest(kept)}); err != nil {
			return err
		}
	}
	return nil
}

func furthest(copies []counter) Position {
	best := copies[0].Position
	for _, c := range copies {
		if best.before(c.Position) {
			best = c.Position
		}
	}
	return best
}

// restride gives a copy a stride, and takes it past a position, to a remainder. nil keeps the one that it has.
func restride(ctx context.Context, conn *pgx.Conn, c counter, stride int64, past Position, to *int64) (counter, error) {
	direction := c.Increment / c.stride()
	err := pg.WithShortLocks(ctx, conn, "alter sequence "+c.Name.String(), func(tx pgx.Tx) error {
		// This holds up nextval until the commit, and makes every session forget the values that it has cached.
		if _, err := tx.Exec(ctx, fmt.Sprintf("ALTER SEQUENCE %s INCREMENT %d", c.Name.SQL(), direction*stride)); err != nil {
			return err
		}
		if err := tx.QueryRow(ctx, "SELECT last_value, is_called FROM "+c.Name.SQL(), pg.Once).Scan(&c.Last, &c.Called); err != nil {
			return err
		}
		wanted := remainder(c.Last, stride)
		if to != nil {
			wanted = *to
		}
		if c.before(past) && c.min <= past.Last && past.Last <= c.max {
			c.Last, c.Called = past.Last, past.Called
		}
		if skip := remainder(direction*(wanted-remainder(c.Last, stride)), stride); skip > 0 {
			c.Last, c.Called = c.Last+direction*skip, true
		}
		return setPositions(ctx, conn, []Position{c.Position})
	})
	c.Increment = direction * stride
	return c, err
}

// Follow is Set for a shard of a link's target, whose sequences may have to keep their remainders.
func Follow(ctx context.Context, conn *pgx.Conn, target site.Site, sequences []Position, exact bool) error {
	if target.IDs != site.Interleave {
		return Set(ctx, conn, sequences, exact)
	}
	cycles := slices.DeleteFunc(slices.Clone(sequences), func(s Position) bool { return !s.Cycle })
	if err := Set(ctx, conn, cycles, exact); err != nil {
		return err
	}
	return Pass(ctx, conn, sequences)
}

// passSQL goes in whole increments. A sequence whose bounds exclude the value has a block of its own, and
// stays. A short way is walked by nextval, which unlike setval cannot take back a concurrent call.
const passSQL = `
SELECT CASE WHEN steps > 10000 THEN setval(seqrelid, (last + steps * seqincrement)::int8)
  ELSE (SELECT max(value) FROM (SELECT nextval(seqrelid) AS value FROM generate_series(1, steps)) walked) END
FROM pg_sequence, LATERAL (SELECT last_value::numeric - CASE WHEN is_called THEN 0 ELSE seqincrement END AS last FROM %s) l,
  LATERAL (SELECT ceil(('%d'::int8 - last) / seqincrement) AS steps) s
WHERE seqrelid = %d AND steps > 0 AND '%[2]d'::int8 BETWEEN seqmin AND seqmax AND last + steps * seqincrement BETWEEN seqmin AND seqmax;`

// Pass is Set for a shard whose sequences must keep their remainders. It moves none back.
func Pass(ctx context.Context, conn *pgx.Conn, sequences []Position) error {
	present, err := readNamesakes(ctx, conn, sequences)
	if err != nil {
		return err
	}
	var statements []string
	for _, s := range sequences {
		if now, exists := present[s.Name]; exists && now.settable && !now.Cycle && now.before(s) {
			statements = append(statements, fmt.Sprintf(passSQL, s.Name.SQL(), s.Last, now.oid))
		}
	}
	for chunk := range slices.Chunk(statements, perStatement) {
		if _, err := conn.Exec(ctx, strings.Join(chunk, "")); err != nil {
			return fmt.Errorf("advance sequences: %w", err)
		}
	}
	return nil
}
