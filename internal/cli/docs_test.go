package cli

import (
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"waybill/internal/pgtest"
)

var update = flag.Bool("update", false, "write docs/commands.md anew")

const commandsPage = "../../docs/commands.md"

func TestTheCommandsPageIsWhatTheCommandsSay(t *testing.T) {
	root := (&app{stdout: io.Discard}).rootCommand()
	var page strings.Builder
	page.WriteString("# Commands\n\n<!-- Generated: go test ./internal/cli -run TestTheCommandsPage -update -->\n\n")
	page.WriteString("Every command and flag, as `waybill COMMAND --help` gives them. A flag overrides [the file](reference.md#waybillyaml).\n\n")
	page.WriteString("All commands take these flags:\n")
	writeFlags(&page, root.PersistentFlags())
	writeCommands(&page, root)
	if *update {
		pgtest.Must(t, os.WriteFile(commandsPage, []byte(page.String()), 0o600))
	}
	stored, err := os.ReadFile(commandsPage)
	pgtest.Must(t, err)
	if string(stored) != page.String() {
		t.Error("docs/commands.md is out of date; run this test with -update")
	}
}

func writeCommands(page io.Writer, parent *cobra.Command) {
	for _, cmd := range parent.Commands() {
		switch {
		case cmd.Hidden:
		case cmd.HasSubCommands():
			writeCommands(page, cmd)
		default:
			fmt.Fprintf(page, "\n## %s\n\n%s.\n\n`%s`\n", strings.TrimPrefix(cmd.CommandPath(), "waybill "), cmd.Short, cmd.UseLine())
			writeFlags(page, cmd.LocalFlags())
		}
	}
}

func writeFlags(page io.Writer, flags *pflag.FlagSet) {
	if flags.HasAvailableFlags() {
		fmt.Fprintf(page, "\n```text\n%s```\n", flags.FlagUsages())
	}
}

var (
	// shownCommand is a line of a code block, up to a comment or whatever else is the shell's.
	shownCommand = regexp.MustCompile(`(?m)^ *(?:\$ )?waybill ((?:"[^"]*"|'[^']*'|[^\n"'#|>&;])+)`)
	shellWord    = regexp.MustCompile(`(?:"[^"]*"|'[^']*'|[^\s"'])+`)
)

func TestEveryCommandInTheDocsIsUnderstood(t *testing.T) {
	pages, err := filepath.Glob("../../docs/*.md")
	pgtest.Must(t, err)
	tried := 0
	for _, page := range append(pages, "../../README.md") {
		text, err := os.ReadFile(page)
		pgtest.Must(t, err)
		for _, match := range shownCommand.FindAllStringSubmatch(strings.ReplaceAll(string(text), "\\\n", ""), -1) {
			tried++
			if err := parse(shellWord.FindAllString(match[1], -1)); err != nil {
				t.Errorf("%s: waybill %s: %v", filepath.Base(page), match[1], err)
			}
		}
	}
	if tried == 0 {
		t.Error("found no command in the docs")
	}
}

func parse(words []string) error {
	for i, word := range words {
		words[i] = strings.Trim(word, `"'`)
	}
	cmd, rest, err := (&app{stdout: io.Discard}).rootCommand().Find(words)
	if err != nil {
		return err
	}
	if err := cmd.ParseFlags(rest); err != nil {
		return err
	}
	if cmd.HasSubCommands() && cmd.Flags().NArg() > 0 {
		return fmt.Errorf("there is no command %s", cmd.Flags().Arg(0))
	}
	return cmd.ValidateArgs(cmd.Flags().Args())
}
