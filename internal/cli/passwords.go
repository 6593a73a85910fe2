package cli

import (
	"os"
	"regexp"
	"strings"
	"unsafe"
)

// passwordForms each capture what comes before a password, and then the password.
var passwordForms = []*regexp.Regexp{
	regexp.MustCompile(`(://[^\s:/@]*:)(\S*)(@)`),
	regexp.MustCompile(`(?i)(password\s*=\s*)('(?:\\.|[^'])*'?|[^\s&]+)`),
}

// maskPasswords covers the errors in which cobra repeats a misplaced argument.
func maskPasswords(message string) string {
	for _, form := range passwordForms {
		message = form.ReplaceAllString(message, "${1}xxxxx${3}")
	}
	return message
}

// TakeArguments returns a copy of the process's arguments, and overwrites the
// passwords in the originals. On Unix os.Args points into the very memory that ps shows.
func TakeArguments() []string {
	var arguments []string
	for _, original := range os.Args[1:] {
		argument := strings.Clone(original)
		arguments = append(arguments, argument)
		shown := unsafe.Slice(unsafe.StringData(original), len(original))
		for _, form := range passwordForms {
			for _, match := range form.FindAllStringSubmatchIndex(argument, -1) {
				copy(shown[match[4]:match[5]], strings.Repeat("x", len(argument)))
			}
		}
	}
	return arguments
}
