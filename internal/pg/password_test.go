package pg

import (
	"strings"
	"testing"
)

func TestAPasswordCommandThatIsWrittenForAShellIsNotQuoted(t *testing.T) {
	for _, first := range []string{"echo SECRET", "TOKEN=SECRET vault", "./vault SECRET"} {
		_, err := (&PasswordCommand{Arguments: []string{first}}).run(t.Context())
		if err == nil || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%s: %v", first, err)
		}
	}
}
