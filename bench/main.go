// Bench measures Waybill against its peers, on throwaway servers of the newest
// PostgreSQL installed. Contenders take turns on the same work, and each result
// is checked by plain SQL before its figure counts.
//
//	go run ./bench [flags] [workload or family ...]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"text/tabwriter"
	"time"
)

// workload is one measurement. It prints its figures through its env.
type workload struct {
	name, family string
	about        string
	byName       bool // too long for a plain make bench: it runs only when named
	run          func(context.Context, *env) error
}

// workloads run in the order of their registration, whatever the command line's.
var workloads []workload

func register(more ...workload) { workloads = append(workloads, more...) }

func main() {
	log.SetFlags(0)
	var e env
	flag.StringVar(&e.binary, "waybill", "", "measure this `binary` (default: build one)")
	flag.IntVar(&e.runs, "runs", 5, "take the median of `n` runs")
	flag.Float64Var(&e.scale, "scale", 1, "multiply the sizes by `factor`: 0.05 for a trial, 10 for 20 million rows")
	flag.DurationVar(&e.delay, "delay", 0, "add this `round-trip time` to each of the contenders' connections")
	flag.StringVar(&e.beside, "beside", "target", "with -delay, the `side` that Waybill reaches without it: target, source or neither")
	flag.BoolVar(&e.fsync, "fsync", true, "make commits durable; without that, lag shows the bare path")
	flag.BoolVar(&e.tls, "tls", false, "encrypt the contenders' connections")
	flag.StringVar(&e.profiles, "profile", "", "write Waybill's CPU profiles to `folder`")
	flag.Usage = usage
	flag.Parse()

	chosen, err := choose(flag.Args())
	if err == nil && (e.runs < 1 || e.scale <= 0) {
		err = errors.New("-runs and -scale must be positive")
	}
	if err == nil && !slices.Contains([]string{"target", "source", "neither"}, e.beside) {
		err = errors.New("-beside must be target, source or neither")
	}
	if err == nil {
		err = run(&e, chosen)
	}
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func usage() {
	fmt.Fprintln(os.Stderr, "usage: go run ./bench [flags] [workload or family ...]")
	flag.PrintDefaults()
	table := tabwriter.NewWriter(os.Stderr, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nWORKLOAD\tFAMILY\tWORK")
	for _, w := range workloads {
		if w.byName {
			w.about += " (only when named)"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", w.name, w.family, w.about)
	}
	table.Flush()
}

func choose(names []string) ([]workload, error) {
	for _, name := range names {
		if !slices.ContainsFunc(workloads, func(w workload) bool { return w.name == name || w.family == name }) {
			return nil, fmt.Errorf("there is no workload %q; -help lists them", name)
		}
	}
	return slices.DeleteFunc(slices.Clone(workloads), func(w workload) bool {
		return !slices.Contains(names, w.name) && (w.byName || len(names) > 0 && !slices.Contains(names, w.family))
	}), nil
}

// run goes on after a workload fails, since the others' figures still count.
func run(e *env, chosen []workload) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	defer func() { err = errors.Join(err, e.close()) }()
	if err := e.open(ctx); err != nil {
		return err
	}
	fmt.Println(e.describe())
	for _, w := range chosen {
		began := time.Now()
		e.workload = w.name
		fmt.Printf("\n%s: %s\n", w.name, w.about)
		if failure := w.run(ctx, e); failure != nil {
			e.note("FAILED: %v", failure)
			err = errors.Join(err, fmt.Errorf("%s failed", w.name))
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		log.Printf("  (%s with its set-up)", time.Since(began).Round(time.Second))
	}
	fmt.Printf("\nSummary: %s\n", e.describe())
	for _, line := range e.summary {
		fmt.Println(line)
	}
	return err
}
