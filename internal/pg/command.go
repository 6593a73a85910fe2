package pg

import "al.essio.dev/pkg/shellescape"

// Command is a waybill command line for a message, quoted so that it can be pasted into a shell.
func Command(arguments ...string) string { return "waybill " + shellescape.QuoteCommand(arguments) }
