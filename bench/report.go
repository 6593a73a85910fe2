package main

import (
	"fmt"
	"strings"
	"time"
)

func (f figure) String() string {
	text := f.name + " " + duration(f.elapsed)
	if f.most > f.least {
		text += " [" + duration(f.least) + " to " + duration(f.most) + "]"
	}
	if f.peakBytes > 0 {
		text += fmt.Sprintf(" (%s of CPU, %d MiB)", duration(f.cpu), f.peakBytes/mebibyte)
	}
	return text
}

func duration(d time.Duration) string {
	if d < 100*time.Millisecond {
		return fmt.Sprintf("%.2f ms", d.Seconds()*1000)
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}

// note prints a result at once, and again in the summary.
func (e *env) note(format string, arguments ...any) {
	text := fmt.Sprintf(format, arguments...)
	fmt.Println("  " + text)
	first, _, _ := strings.Cut(text, "\n")
	e.summary = append(e.summary, fmt.Sprintf("  %-12s %s", e.workload, first))
}

// faster reports how many times as fast ours was as the peer, against each goal.
func (e *env) faster(ours, peer figure, goals ...float64) {
	ratio := peer.elapsed.Seconds() / ours.elapsed.Seconds()
	text := fmt.Sprintf("%s, %s: %.2fx as fast", ours, peer, ratio)
	for _, goal := range goals {
		text += fmt.Sprintf("; goal %gx %s", goal, verdict(ratio >= goal))
	}
	if ours.busy > 0 && peer.busy > 0 {
		text += fmt.Sprintf("; the machine's CPU: %s against %s", duration(ours.busy), duration(peer.busy))
	}
	if ours.peakBytes > memoryGoal {
		text += fmt.Sprintf("; goal %d MiB %s", memoryGoal/mebibyte, verdict(false))
	}
	e.note("%s", text)
}

// atMost reports a value against each upper limit.
func (e *env) atMost(what string, value float64, unit string, limits ...float64) {
	text := fmt.Sprintf("%s: %.2f%s", what, value, unit)
	for _, limit := range limits {
		text += fmt.Sprintf("; goal at most %g%s %s", limit, unit, verdict(value <= limit))
	}
	e.note("%s", text)
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "MISSED"
}
