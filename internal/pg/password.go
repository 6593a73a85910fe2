package pg

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"time"

	"waybill/internal/pg/libpq"
)

const commandPatience = 30 * time.Second

// afterProgram is what a first item has too much if it was written as for a shell.
var afterProgram = regexp.MustCompile(`(?s)[\s=].*`)

// PasswordCommand is a program that prints a password, such as a token that lasts for minutes.
type PasswordCommand struct {
	Arguments []string // the program first; no shell reads them
	Folder    string   // in which it runs
}

// WithPasswordCommand returns the endpoint with a command that is run for each new connection.
func (e Endpoint) WithPasswordCommand(command PasswordCommand) Endpoint {
	e.passwordCommand = &command
	return e
}

// commandError has neither the arguments nor the output, since either may hold a secret.
type commandError struct {
	program, fault string
}

func (e *commandError) Error() string {
	return fmt.Sprintf("password_command %s %s", e.program, e.fault)
}

func (e Endpoint) password(ctx context.Context, host libpq.Host) (string, error) {
	if e.passwordCommand == nil {
		return e.address.Password(host), nil
	}
	name := host.Name
	if name == "" {
		name = host.IP
	}
	return e.passwordCommand.run(ctx, "WAYBILL_SHARD="+e.Name, "WAYBILL_HOST="+name, fmt.Sprint("WAYBILL_PORT=", host.Port),
		"WAYBILL_USER="+e.User(), "WAYBILL_DATABASE="+e.Database())
}

func (c *PasswordCommand) run(ctx context.Context, variables ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, commandPatience)
	defer cancel()
	command := exec.CommandContext(ctx, c.Arguments[0], c.Arguments[1:]...)
	command.Dir = c.Folder
	command.Env = append(command.Environ(), variables...)
	// A script that hangs does so in a child, which must end too.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
	command.WaitDelay = time.Second
	output, err := command.Output()
	password := strings.TrimRight(string(output), "\r\n")
	fault := ""
	switch {
	case err != nil && ctx.Err() != nil:
		fault = "did not finish in time"
	case err != nil && !errors.Is(err, exec.ErrWaitDelay): // it may leave an agent running
		fault = "failed: " + cmp.Or(errors.Unwrap(err), err).Error() // a failure to start quotes the whole first item
	case password == "":
		fault = "printed nothing"
	case strings.ContainsAny(password, "\n\x00"):
		fault = "printed more than one line"
	default:
		return password, nil
	}
	return "", &commandError{afterProgram.ReplaceAllString(c.Arguments[0], "..."), fault}
}
