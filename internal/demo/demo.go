// Package demo shows Waybill at work on throwaway servers. Each scene runs the
// real program, with the commands that it prints.
//
// Invariant: whatever a scene claims is checked by plain SQL, and however the
// demo ends, it leaves no process and no file behind.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"waybill/internal/localpg"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	oldestMajor = 14

	// scenePatience bounds a scene that only a failure would keep so long.
	scenePatience = 2 * time.Minute
)

type scene struct {
	title string
	play  func(*stage)
}

// scenes play in order. Those of the shop build on one another.
var scenes = []scene{
	{"Begin an upgrade: copy a busy server, and follow it", copyAndFollow},
	{"Find and repair a damaged row, while writes go on", damageAndRepair},
	{"Take back an UPDATE that lacked its WHERE", undoMistake},
	{"Follow a migration", migrate},
	{"Recover from a lost slot, without a new copy", loseSlot},
	{"End the upgrade: switch over with the application following, and go back", switchOver},
	{"Move half of a table to a new shard, while writes go on", moveRange},
	{"Age old rows out to warm and to Parquet, and archive a deleted metric", ageOut},
	{"Deliver a message later, if its transaction commits", deliverLater},
}

// Result lists the scenes whose checks held.
type Result struct {
	Scenes  []string `json:"scenes"`
	Seconds float64  `json:"seconds"`
}

// Run plays every scene with the given waybill program, and narrates to out.
func Run(ctx context.Context, program string, out io.Writer) (result Result, err error) {
	began := time.Now()
	s := &stage{program: program, out: out, variables: map[string]string{}}
	defer func() { err = errors.Join(err, s.clear()) }()
	if err := s.setUp(ctx); err != nil {
		return result, err
	}
	for i, scene := range scenes {
		fmt.Fprintf(out, "\n== %d. %s\n", i+1, scene.title)
		if err := s.play(ctx, scene); ctx.Err() != nil {
			return result, context.Cause(ctx)
		} else if err != nil {
			s.failed = true
			return result, fmt.Errorf("scene %d failed: %w", i+1, err)
		}
		result.Scenes = append(result.Scenes, scene.title)
	}
	result.Seconds = time.Since(began).Round(100 * time.Millisecond).Seconds()
	return result, nil
}

// setUp starts the oldest version at hand as the source, and the newest as the target.
func (s *stage) setUp(ctx context.Context) (err error) {
	installs := slices.DeleteFunc(localpg.Find(ctx, "initdb"), func(i localpg.Install) bool { return i.Major < oldestMajor })
	if len(installs) == 0 {
		return cmp.Or[error](context.Cause(ctx), &pg.UserError{
			What: fmt.Sprintf("the demo needs the server programs of PostgreSQL %d or later, and found none", oldestMajor),
			Next: "install your system's postgresql package, or set " + localpg.SearchVariable + " to the folder that holds initdb",
		})
	}
	if s.dir, err = os.MkdirTemp("", "waybill-demo-"); err != nil {
		return err
	}
	s.atEnd(func() error { return os.RemoveAll(s.dir) })

	oldest, newest := installs[0], installs[len(installs)-1]
	fmt.Fprintf(s.out, "Starting two throwaway servers: east is PostgreSQL %d, and west is PostgreSQL %d.\n", oldest.Major, newest.Major)
	start := func(server **localpg.Server, install localpg.Install) func() error {
		return func() (err error) {
			*server, err = localpg.New(ctx, install, "fsync=off", "shared_buffers=64MB", "max_slot_wal_keep_size=1GB")
			return err
		}
	}
	var servers task.Group
	servers.Go(start(&s.east, oldest))
	servers.Go(start(&s.west, newest))
	err = servers.Wait()
	for _, server := range []*localpg.Server{s.east, s.west} {
		if server != nil {
			s.atEnd(server.Remove)
		}
	}
	return cmp.Or(context.Cause(ctx), err)
}

func (s *stage) play(ctx context.Context, scene scene) error {
	var cancel context.CancelFunc
	s.ctx, cancel = context.WithTimeoutCause(ctx, scenePatience, fmt.Errorf("it took over %s", scenePatience))
	defer cancel()
	scene.play(s)
	if s.err != nil && s.ctx.Err() != nil {
		return fmt.Errorf("%w: %w", context.Cause(s.ctx), s.err)
	}
	return s.err
}
