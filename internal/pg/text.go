package pg

import (
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// Storable makes a message that quotes users' bytes safe to store as text in
// conn's database, whose encoding may lack the very characters that it is about.
func Storable(conn *pgconn.PgConn, message string) string {
	message = strings.ReplaceAll(strings.ToValidUTF8(message, "?"), "\x00", "?")
	if conn.ParameterStatus("server_encoding") == "UTF8" {
		return message
	}
	var ascii strings.Builder
	for _, r := range message {
		if r < 0x80 {
			ascii.WriteRune(r)
		} else {
			ascii.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return ascii.String()
}
