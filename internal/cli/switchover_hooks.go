package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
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
		return func(ctx context.Context, links []link.Spec) error { return runHook(ctx, name, command, links) }, nil
	})
}

func runHook(ctx context.Context, name, command string, links []link.Spec) error {
	shell := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	shell.Env = append(os.Environ(), hookVariables(name, links)...)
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
func hookVariables(hook string, links []link.Spec) []string {
	variable := func(name string, links []link.Spec, value func(link.Spec) string) string {
		var lines []string
		for _, l := range links {
			lines = append(lines, value(l))
		}
		return "WAYBILL_" + name + "=" + strings.Join(lines, "\n")
	}
	variables := []string{"WAYBILL_HOOK=" + hook, variable("LINKS", links, func(l link.Spec) string { return l.Name })}
	for prefix, side := range map[string]func(link.Spec) site.Site{
		"FROM": func(l link.Spec) site.Site { return l.From },
		"TO":   func(l link.Spec) site.Site { return l.To },
	} {
		host, port := side(links[0]).Home().Server()
		variables = append(variables,
			variable(prefix, links, func(l link.Spec) string { return side(l).Name }),
			variable(prefix+"_DATABASES", links, func(l link.Spec) string { return side(l).Home().Database() }),
			"WAYBILL_"+prefix+"_HOST="+host, "WAYBILL_"+prefix+"_PORT="+strconv.Itoa(int(port)))
	}
	return variables
}
