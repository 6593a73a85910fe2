package serial

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"waybill/internal/keyspace"
)

// script runs the scenarios in testdata against one range and one target shard.
// Numbers stand for log order. Below ---- is what the command above must print.
type script struct {
	t         *testing.T
	reached   Reached
	gates     map[string]*Gate
	queues    map[string][]queued
	pushed    int
	arrived   []string
	discarded int
}

type queued struct {
	at      int
	key     string
	barrier *Barrier
}

func TestScenarios(t *testing.T) {
	files, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(files) == 0 {
		t.Fatal("no scenarios", err)
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			text, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			s := &script{t: t, gates: map[string]*Gate{}, queues: map[string][]queued{}}
			for block := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n\n") {
				commands, want, checked := strings.Cut(block, "\n----\n")
				var got string
				for line := range strings.Lines(commands) {
					if line[0] != '#' {
						got = s.run(strings.Fields(line))
					}
				}
				if checked && got != want {
					t.Fatalf("%s\n got: %s\nwant: %s", commands, got, want)
				}
			}
		})
	}
}

func (s *script) number(text string) int {
	n, err := strconv.Atoi(text)
	if err != nil {
		s.t.Fatal(err)
	}
	return n
}

func option(words []string, name string) string {
	for _, word := range words {
		if value, found := strings.CutPrefix(word, name+"="); found {
			return value
		}
	}
	return "0"
}

func (s *script) run(words []string) string {
	lane := words[1]
	everywhere := func(name string) Epochs {
		return Epochs{}.With(keyspace.Interval{}, int64(s.number(option(words, name))))
	}
	var decision Decision
	switch words[0] {
	case "history":
		s.history(strings.Split(option(words, "owners"), ","))
		s.pushed = s.number(option(words, "pushed"))
	case "queue":
		s.gates[lane] = &Gate{}
		for _, word := range words[2:] {
			s.queues[lane] = append(s.queues[lane], s.parse(word))
		}
	case "resume":
		view := View{Owned: everywhere("owned"), Ended: everywhere("ended")}
		if slices.Contains(words, "forked") {
			s.reached = s.reached.Rewind(lane, view)
		}
		var effect Effect
		s.reached, effect = s.reached.Resume(lane, view)
		return fmt.Sprintf("reconcile=%t evict=%v", len(effect.Reconcile) > 0, effect.Evict)
	case "offer":
		at := slices.IndexFunc(s.queues[lane], func(e queued) bool { return e.at == s.number(words[2]) })
		decision = s.offer(lane, at, slices.Contains(words, "fail"))
	case "drain":
		for decision.Verdict = Go; decision.Verdict != Wait && len(s.queues[lane]) > 0; {
			decision = s.offer(lane, 0, false)
		}
	default:
		s.t.Fatalf("unknown command %q", words)
	}
	state := fmt.Sprintf("pushed=%d arrived=%v discarded=%d", s.pushed, s.arrived, s.discarded)
	return strings.TrimSuffix(decision.Verdict.String()+": "+decision.Reason, ": ") + "\n" + strings.TrimSuffix(state, " discarded=0")
}

// history ships one epoch for each owner, and leaves the last one open.
func (s *script) history(owners []string) {
	s.reached, _ = s.reached.Resume(owners[0], View{Owned: Epochs{{Value: 1}}})
	for i, owner := range owners[1:] {
		s.reached, _ = s.reached.Pass(owners[i], Barrier{Kind: Close, Epoch: int64(i + 1), Peer: owner}, true)
		s.reached, _ = s.reached.Pass(owner, Barrier{Kind: Open, Epoch: int64(i + 2), Peer: owners[i]}, true)
	}
}

// parse reads 30, 28:key5 or 32:close=epoch,peer.
func (s *script) parse(word string) queued {
	at, rest, _ := strings.Cut(word, ":")
	kind, rest, isBarrier := strings.Cut(rest, "=")
	if !isBarrier {
		return queued{at: s.number(at), key: kind}
	}
	epoch, peer, _ := strings.Cut(rest, ",")
	return queued{at: s.number(at), barrier: &Barrier{Kind: Kind(kind), Epoch: int64(s.number(epoch)), Peer: peer}}
}

func (s *script) offer(lane string, index int, fail bool) Decision {
	e := s.queues[lane][index]
	decision := s.gates[lane].Admit(e.barrier, func(string) (Reached, error) {
		if fail {
			return s.reached, errors.New("the target did not answer")
		}
		return s.reached, nil
	})
	if decision.Verdict == Wait {
		return decision
	}
	s.queues[lane], s.pushed = slices.Delete(s.queues[lane], index, index+1), e.at
	switch {
	case e.barrier != nil:
		s.reached, _ = s.reached.Pass(lane, *e.barrier, true)
	case e.key != "" && s.reached.Live(lane).At(nil):
		s.arrived = append(s.arrived, e.key)
	case e.key != "":
		s.discarded++
	}
	return decision
}

func TestFormat1StillOpens(t *testing.T) {
	read := func(name string) []byte {
		data, err := os.ReadFile("testdata/" + name)
		if err != nil {
			t.Fatal(err)
		}
		return data
	}
	b, err := ParseBarrier(read("barrier-v1.json"))
	if err != nil {
		t.Fatal(err)
	}
	load := func(string) (Reached, error) { return ParseReached(read("reached-v1.json")) }
	if decision := Check(b, load); decision.Verdict != Go {
		t.Fatalf("%+v: %+v", b, decision)
	}
	b.Start = ""
	if decision := Check(b, load); decision.Verdict != Wait {
		t.Fatalf("%+v: %+v", b, decision)
	}
}

func FuzzParseBarrier(f *testing.F) {
	f.Add([]byte(`{"format":1,"kind":"open","start":"80","end":"c0","epoch":2,"peer":"e1"}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		b, err := ParseBarrier(data)
		if err != nil || b.Kind != Open || b.Epoch == 1 {
			return
		}
		if Check(b, func(string) (Reached, error) { return Reached{}, nil }).Verdict != Wait {
			t.Fatalf("%+v passes on a target that has reached nothing", b)
		}
	})
}
