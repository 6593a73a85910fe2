package link

import (
	"slices"

	"waybill/internal/pg"
)

// Command is a command on this link, complete enough to paste. It leaves out passwords.
func (s Spec) Command(words ...string) string {
	if s.File != "" {
		return pg.Command(slices.Concat(words, []string{"-c", s.File, s.Name})...)
	}
	words = slices.Concat(words, []string{"--from", s.From.Home().WithoutSecrets(), "--to", s.To.Home().WithoutSecrets()})
	if words[0] == "resync" { // its --table narrows the work, and does not choose the link
		return pg.Command(words...)
	}
	for _, pattern := range s.Tables {
		words = append(words, "--table", pattern)
	}
	for _, pattern := range s.ExcludeTables {
		words = append(words, "--exclude-table", pattern)
	}
	return pg.Command(words...)
}

// Reasons are stored without advice, since each reader may know the link by another file or address.

func (s Spec) adviseBlocked(reason string) string {
	return reason + "; mend the target, or run " + s.Command("skip")
}

func (s Spec) adviseHeld(reason string) string {
	return reason + "; bring the right database back, or fail over to the target; if this source is right, run " +
		s.Command("resync", "--accept-source")
}

func (s Spec) dropAgain() string { return "when it is back, run " + s.Command("drop") }
