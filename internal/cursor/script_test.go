package cursor

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"waybill/internal/serial"
)

// Each file in testdata is blocks of commands. Below ---- is the lane's state
// after them, with the rows on its target and the reason for that state.
func TestScripts(t *testing.T) {
	files, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(files) == 0 {
		t.Fatal("no scripts", err)
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			text, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			w := newWorld()
			for block := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n\n") {
				commands, want, _ := strings.Cut(block, "\n----\n")
				for line := range strings.Lines(commands) {
					w.command(t, strings.Fields(line))
				}
				if got := w.String(); got != want || w.breach() != "" {
					t.Fatalf("%s\n got: %s\nwant: %s\n%s", commands, got, want, w.breach())
				}
			}
		})
	}
}

func (w *world) command(t *testing.T, words []string) {
	switch words[0] {
	case "#":
	case "write":
		for _, row := range words[1:] {
			w.write(row)
		}
	case "poison":
		w.poisoned[words[1]] = true
	case "mend":
		clear(w.poisoned)
	case "skip":
		w.skip = true
	case "barrier":
		w.append(txn{barrier: true})
	case "gate":
		w.gateway = map[string]serial.Verdict{"wait": serial.Wait, "go": serial.Go, "recover": serial.Recover}[words[1]]
	case "start":
		w.start()
	case "load":
		w.load(-1)
	case "load-until-killed":
		w.load(2)
	case "hold":
		w.do(TooDestructive("it would remove too much"))
	case "stream":
		for w.m != nil && w.next < len(w.log) && w.deliver() != Wait {
		}
	case "commit":
		w.commit(len(words) > 1)
	case "crash-target":
		w.crashTarget()
	case "lose-slot":
		w.loseSlot()
	case "restore-without":
		n, _ := strconv.Atoi(words[1]) // a slip shows in the script's result
		w.restore(len(w.log) - n)
	default:
		t.Fatalf("no command %q", words[0])
	}
}
