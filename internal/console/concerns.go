package console

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

	"waybill/internal/lifecycle"
	"waybill/internal/link/health"
	"waybill/internal/node"
	"waybill/internal/timers"
)

// Concern is one reason why the page cannot say that all is safe.
type Concern struct {
	Kind     string `json:"kind"` // link, site, group, topic or node
	Name     string `json:"name"`
	What     string `json:"what"`
	Critical bool   `json:"critical"` // it will not pass unless someone acts
}

type finding struct {
	what     string
	critical bool
}

func critical(format string, a ...any) finding { return finding{fmt.Sprintf(format, a...), true} }
func warning(format string, a ...any) finding  { return finding{fmt.Sprintf(format, a...), false} }

// Concerns lists what is amiss, critical things first.
func Concerns(s Status) []Concern {
	urgent, rest := []Concern{}, []Concern{}
	add := func(kind, name string, findings ...finding) {
		for _, f := range findings {
			f.critical = f.critical && !strings.HasSuffix(f.what, awaited)
			if concern := (Concern{kind, name, f.what, f.critical}); f.critical {
				urgent = append(urgent, concern)
			} else {
				rest = append(rest, concern)
			}
		}
	}
	for _, l := range s.Links {
		add("link", l.Name, linkFindings(l)...)
	}
	for _, site := range s.Sites {
		if site.Error != "" {
			add("site", site.Name, critical("has a map that cannot be read: %s", site.Error))
		}
	}
	for _, g := range s.Groups {
		add("group", g.Name, groupFindings(g)...)
	}
	for _, t := range s.Topics {
		add("topic", t.Name, topicFindings(t)...)
	}
	add("node", s.Node.Name, nodeFindings(s.Node)...)
	return append(urgent, rest...)
}

func linkFindings(l health.Status) (findings []finding) {
	if l.Health != health.Healthy || l.State != health.Streaming {
		broken := l.Health == health.Diverged || l.Health == health.Unavailable
		what := "is " + string(l.Health)
		if !broken && l.State != health.Streaming {
			what = "is " + string(l.State)
		}
		if strings.HasPrefix(l.Reason, string(l.State)) && !broken {
			what = "is " + l.Reason
		} else if l.Reason != "" {
			what += ": " + l.Reason
		}
		findings = append(findings, finding{what, broken || l.State == health.Blocked || l.State == health.Stopped})
	}
	if n := len(l.NotFollowed); n > 0 && l.Health == health.Healthy {
		findings = append(findings, warning("has %s on its definitions; see waybill status", english.Plural(n, "remark", "")))
	} else if n > 0 {
		findings = append(findings, warning("does not follow %s", english.Plural(n, "schema change", "")))
	}
	return findings
}

func groupFindings(g lifecycle.Status) (findings []finding) {
	if g.Error != "" {
		return []finding{critical("cannot be read: %s", g.Error)}
	}
	for _, stage := range g.Stages {
		if stage.Error != "" {
			findings = append(findings, critical("cannot read its stage %s: %s", stage.Name, stage.Error))
		}
	}
	if len(g.Faults) > 0 {
		findings = append(findings, critical("has %s missing or damaged: %s", english.Plural(len(g.Faults), "file", ""), g.Faults[0]))
	}
	if g.LastRun == nil {
		findings = append(findings, warning("has yet to finish a run; wait for its schedule, or start one with waybill lifecycle run"))
	}
	if g.Overdue {
		findings = append(findings, warning("has missed a scheduled run, so nothing ages; start a node with waybill run"))
	}
	if len(g.Errors) > 0 {
		findings = append(findings, warning("had %s in its last run: %s", english.Plural(len(g.Errors), "error", ""), g.Errors[0]))
	} else if g.SegmentsRetained > 0 {
		findings = append(findings, warning("had to leave %s in place", english.Plural(g.SegmentsRetained, "segment", "")))
	}
	return findings
}

func topicFindings(t timers.Status) (findings []finding) {
	if t.State != timers.Delivering {
		return []finding{{fmt.Sprintf("is %s: %s", t.State, t.Reason), t.State != timers.Impaired || t.DamagedLedgers > 0}}
	}
	for _, s := range t.Subscriptions {
		if s.Failing {
			findings = append(findings, warning("could not deliver to %s, and will try again: %s", s.Name, s.LastError))
		}
		if s.DeadLetters > 0 {
			letters := english.Plural(int(s.DeadLetters), "dead letter", "")
			findings = append(findings, warning("has %s for %s; to try again, run %s", letters, s.Name, s.RetryCommand))
		}
	}
	return findings
}

func nodeFindings(n node.Status) (findings []finding) {
	for _, job := range n.Jobs {
		if job.State == node.Retrying {
			findings = append(findings, critical("cannot run %s: %s", job.ID, job.Error))
		}
	}
	if n.Coordination == node.EtcdAway {
		findings = append(findings, warning("cannot reach etcd; its jobs go on, and are not rebalanced"))
	}
	return findings
}
