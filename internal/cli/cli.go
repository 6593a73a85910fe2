// Package cli is the waybill command.
//
// Invariant: results go to standard output and everything else to standard
// error, and no control character from a database reaches either one raw.
package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/pprof"
	"syscall"

	"github.com/spf13/cobra"

	"waybill/internal/config"
)

// The exit statuses.
const (
	exitDone   = 0
	exitFound  = 1
	exitFailed = 2
)

// errFound ends a command that has printed a difference or an obstacle.
var errFound = errors.New("a difference or an obstacle was found")

// app is what all commands share: the global flags and the two outputs.
type app struct {
	stdout io.Writer
	stderr *screen

	json       bool
	configPath string
	logFormat  string
	verbose    bool

	printed bool // a result has been written
}

// commands holds what each command's file has registered.
var commands []func(*app) *cobra.Command

func register(command func(*app) *cobra.Command) { commands = append(commands, command) }

// Main runs a command line, and returns its exit status.
func Main(arguments []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	a := &app{stdout: os.Stdout, stderr: &screen{out: os.Stderr}}
	root := a.rootCommand()
	root.SetArgs(arguments)
	err := profiled(func() error { return root.ExecuteContext(ctx) })
	a.stderr.close()
	switch {
	case err == nil:
		return exitDone
	case ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx))):
		err = errors.New("interrupted; run the command again to go on")
	case errors.Is(err, errFound):
		return exitFound
	}
	a.complain(err)
	return exitFailed
}

func (a *app) complain(err error) {
	message := maskPasswords(err.Error())
	if a.logFormat == "json" {
		slog.Error(message)
	} else {
		fmt.Fprintln(a.stderr, "waybill:", message)
	}
	if a.json && !a.printed {
		_ = a.print(map[string]string{"error": message}, nil) // standard error has it too
	}
}

// print writes a result: as JSON under --json, and otherwise through text.
func (a *app) print(result any, text func(io.Writer)) error {
	var buffer bytes.Buffer
	if a.json {
		encoder := json.NewEncoder(&buffer)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(result); err != nil {
			return fmt.Errorf("encode the result: %w", err)
		}
	} else {
		text(&buffer)
	}
	a.printed = true
	if _, err := (printable{a.stdout}).Write(buffer.Bytes()); err != nil {
		return fmt.Errorf("write the result: %w", err)
	}
	return nil
}

// load reads the file that -c names, or else ./waybill.yaml.
func (a *app) load() (*config.File, error) {
	if a.configPath == "" {
		return config.Load(config.DefaultPath)
	}
	return config.Load(a.configPath)
}

// untilStopped is the result of a command that runs until a signal stops it.
func (a *app) untilStopped(ctx context.Context, err error) error {
	if ctx.Err() == nil {
		return err
	}
	slog.Info("stopped")
	return a.print(map[string]bool{"stopped": true}, func(io.Writer) {})
}

// profiled runs work, under the CPU profiler if WAYBILL_CPUPROFILE names a file for it.
func profiled(work func() error) (err error) {
	path := os.Getenv("WAYBILL_CPUPROFILE")
	if path == "" {
		return work()
	}
	file, err := os.Create(path)
	if err != nil {
		return fmt.Errorf("WAYBILL_CPUPROFILE: %w", err)
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if err := pprof.StartCPUProfile(file); err != nil {
		return fmt.Errorf("WAYBILL_CPUPROFILE: %w", err)
	}
	defer pprof.StopCPUProfile()
	return work()
}
