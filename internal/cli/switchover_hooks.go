package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"waybill/internal/link"
	"waybill/internal/link/handover"
	"waybill/internal/site"
)

// hookFlag reads a shell command as one of a switchover's hooks.
func hookFlag(into *handover.Hook, name string) pflag.Value {
	return parsedFlag(into, func(command string) (handover.Hook, error) {
		if strings.TrimSpace(command) == "" {
			return nil, errors.New("the command is empty") // as from a variable that is not set
		}
		return func(ctx context.Context, pause handover.Pause) error { return runHook(ctx, name, command, pause) }, nil
	})
}

func runHook(ctx context.Context, name, command string, pause handover.Pause) error {
	shell := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	shell.Env = append(os.Environ(), hookVariables(name, pause)...)
	shell.Stdout, shell.Stderr = os.Stderr, os.Stderr
	// A hook that is cut short must take its children along, or one could pause a pooler after the abort has resumed it.
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	shell.Cancel = func() error { return syscall.Kill(-shell.Process.Pid, syscall.SIGKILL) }
	if err := shell.Run(); err != nil {
		return fmt.Errorf("the command of --%s failed: %w", name, err) // its text may hold a password
	}
	return nil
}

// hookVariables has one line in a variable for each link, and the servers of the first.
func hookVariables(hook string, pause handover.Pause) []string {
	eachLink := func(name string, value func(link.Spec) string) string {
		var lines []string
		for _, l := range pause.Links {
			lines = append(lines, value(l))
		}
		return "WAYBILL_" + name + "=" + strings.Join(lines, "\n")
	}
	describe := func(prefix string, server handover.Server, side func(link.Spec) site.Site) []string {
		return []string{
			eachLink(prefix, func(l link.Spec) string { return side(l).Name }),
			eachLink(prefix+"_DATABASES", func(l link.Spec) string { return side(l).Home().Database() }),
			"WAYBILL_" + prefix + "_HOST=" + server.Host, "WAYBILL_" + prefix + "_PORT=" + strconv.Itoa(int(server.Port)),
		}
	}
	return slices.Concat(
		[]string{"WAYBILL_HOOK=" + hook, eachLink("LINKS", func(l link.Spec) string { return l.Name })},
		describe("FROM", pause.From, func(l link.Spec) site.Site { return l.From }),
		describe("TO", pause.To, func(l link.Spec) site.Site { return l.To }))
}
