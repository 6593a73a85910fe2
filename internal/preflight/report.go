package preflight

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// Severity says whether a finding stops a sync.
type Severity string

// The two severities.
const (
	Obstacle Severity = "obstacle" // a sync refuses to start
	Warning  Severity = "warning"  // a sync works, at a cost
)

// Finding is one obstacle or warning.
type Finding struct {
	Severity Severity `json:"severity"`
	Shard    string   `json:"shard,omitempty"`
	What     string   `json:"what"`
	Fix      string   `json:"fix,omitempty"`
}

func (f Finding) String() string {
	if f.Shard == "" {
		return f.What
	}
	return f.Shard + ": " + f.What
}

// Report is what a sync would do, and what stands in its way. Obstacles come first.
type Report struct {
	Plan     []string  `json:"plan"`
	Findings []Finding `json:"findings"`
}

// Refusals is the report on a group or a topic, whose own checks found these obstacles.
func Refusals(obstacles []error) *Report {
	r := &Report{Plan: []string{}, Findings: []Finding{}}
	for _, err := range obstacles {
		r.failure(Obstacle, "", err)
	}
	return r
}

// Blocked reports whether there is an obstacle.
func (r *Report) Blocked() bool { return r.count(Obstacle) > 0 }

// Err lists every obstacle with its fix. It is nil if there is none.
func (r *Report) Err() error {
	if !r.Blocked() {
		return nil
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%s in the way:", count(r.count(Obstacle), "obstacle"))
	for _, f := range r.Findings {
		if f.Severity == Obstacle {
			fmt.Fprintf(&text, "\n  %s%s", f, fixLines(f, "    "))
		}
	}
	return errors.New(text.String())
}

// WriteText prints the report for people.
func (r *Report) WriteText(w io.Writer) error {
	var text strings.Builder
	if len(r.Plan) > 0 {
		fmt.Fprintf(&text, "sync would:\n  - %s\n\n", strings.Join(r.Plan, "\n  - "))
	}
	for _, f := range r.Findings {
		fmt.Fprintf(&text, "%s: %s%s\n\n", f.Severity, f, fixLines(f, "  "))
	}
	verdict := "Ready"
	switch {
	case r.Blocked():
		verdict = "Not ready"
	case len(r.Plan) > 0:
		verdict = "Ready to sync"
	}
	fmt.Fprintf(&text, "%s: %s, %s.\n", verdict, count(r.count(Obstacle), "obstacle"), count(r.count(Warning), "warning"))
	_, err := io.WriteString(w, text.String())
	return err
}

func fixLines(f Finding, indent string) string {
	if f.Fix == "" {
		return ""
	}
	return "\n" + indent + "fix: " + strings.ReplaceAll(f.Fix, "\n", "\n"+indent+"     ")
}

func (r *Report) count(severity Severity) (n int) {
	for _, f := range r.Findings {
		if f.Severity == severity {
			n++
		}
	}
	return n
}

func (r *Report) add(severity Severity, shard, what, fix string) {
	r.Findings = append(r.Findings, Finding{Severity: severity, Shard: shard, What: what, Fix: fix})
}

// failure records an error, with its next step as the fix.
func (r *Report) failure(severity Severity, shard string, err error) {
	what, fix := err.Error(), ""
	if explained, ok := errors.AsType[*pg.UserError](err); ok {
		what, fix = strings.TrimSuffix(what, "; "+explained.Next), explained.Next
	}
	r.add(severity, shard, what, fix)
}

// Refuse adds an obstacle that was found elsewhere.
func (r *Report) Refuse(err error) {
	r.failure(Obstacle, "", err)
	r.sort()
}

func (r *Report) sort() {
	slices.SortStableFunc(r.Findings, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
}

// maxListed bounds the names in one finding, so that 10,000 tables stay readable.
const maxListed = 25

// list names items in a sentence.
func list[T any](items []T) string {
	return bounded(items, ", ", "and %d more", func(item T) string { return fmt.Sprint(item) })
}

// statements writes one line of SQL for each item.
func statements[T any](items []T, sql func(T) string) string {
	return bounded(items, "\n", "-- and likewise for %d more", sql)
}

func bounded[T any](items []T, separator, more string, show func(T) string) string {
	var parts []string
	for _, item := range items[:min(len(items), maxListed)] {
		parts = append(parts, show(item))
	}
	if len(items) > maxListed {
		parts = append(parts, fmt.Sprintf(more, len(items)-maxListed))
	}
	return strings.Join(parts, separator)
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func where[T any](items []T, keep func(T) bool) []T {
	var kept []T
	for _, item := range items {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}
