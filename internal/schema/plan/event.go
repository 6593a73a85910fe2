package plan

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// EventVersion is the format of the events that this program writes and reads.
const EventVersion = "1"

// Event is what one DDL command did on the source.
type Event struct {
	Text      string // as logged
	objects   []*object
	dropped   []droppedObject
	Rewritten change.OID // a table whose rows changed without being logged
	refreshed change.OID // a materialized view
	Doubt     bool       // the trigger could not tell everything
}

type droppedObject struct {
	key   key
	index pg.Name // set for an index
}

// ParseEvent reads an entry of the DDL log.
func ParseEvent(text string) (Event, error) {
	fields, err := parseList(text)
	if err != nil || len(fields) < 2 || len(fields)%2 != 0 || fields[0] != "version" {
		return Event{}, fmt.Errorf("DDL event %.80q: %w", text, errMalformedList)
	}
	if fields[1] != EventVersion {
		return Event{}, &pg.UserError{
			What:  "the source's DDL log was written by a later Waybill",
			Cause: fmt.Sprintf("an event has version %.10q, and this program knows %s", fields[1], EventVersion),
			Next:  "upgrade Waybill",
		}
	}
	event := Event{Text: text}
	for pair := range slices.Chunk(fields[2:], 2) {
		if err := event.read(pair[0], pair[1]); err != nil {
			return Event{}, fmt.Errorf("DDL event, field %.20q: %w", pair[0], err)
		}
	}
	return event, nil
}

func (e *Event) read(field, value string) (err error) {
	switch field {
	case "doubt":
		e.Doubt = value != ""
	case "rewritten":
		e.Rewritten, err = ParseOID(value)
	case "refreshed":
		e.refreshed, err = ParseOID(value)
	case "objects":
		e.objects, err = parseEach(value, parseObject)
	case "dropped":
		e.dropped, err = parseEach(value, parseDropped)
	}
	return err
}

// ParseOID reads an OID as the server prints it.
func ParseOID(text string) (change.OID, error) {
	oid, err := strconv.ParseUint(text, 10, 32)
	return change.OID(oid), err
}

func parseDropped(text string) (droppedObject, error) {
	ref, address, _ := strings.Cut(text, " ")
	dropped := droppedObject{key: parseKey(ref)}
	names, err := parseList(address)
	if len(names) == 2 {
		dropped.index = pg.Name{Schema: names[0], Name: names[1]}
	}
	return dropped, err
}

func parseEach[T any](list string, parse func(string) (T, error)) ([]T, error) {
	elements, err := parseList(list)
	if err != nil {
		return nil, err
	}
	parsed := make([]T, len(elements))
	for i, element := range elements {
		if parsed[i], err = parse(element); err != nil {
			return nil, err
		}
	}
	return parsed, nil
}
