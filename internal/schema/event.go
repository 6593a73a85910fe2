package schema

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

const eventVersion = "1"

// Event is what one DDL command did on the source.
type Event struct {
	text      string // as logged
	objects   []*object
	dropped   []droppedObject
	rewritten change.OID // a table whose rows changed without being logged
	refreshed change.OID // a materialized view
	doubt     bool       // the trigger could not tell everything
}

type droppedObject struct {
	key   key
	index pg.Name // set for an index
}

// DecodeEvent reads a row that was inserted into LogTable.
func DecodeEvent(rel *change.Relation, row change.Tuple) (Event, error) {
	values, at := row.Values(nil), rel.Index("event")
	if at < 0 || at >= len(values) {
		return Event{}, fmt.Errorf("a row of %s has no event", LogTable)
	}
	return parseEvent(string(values[at].Data)) // text has the same bytes in binary
}

func parseEvent(text string) (Event, error) {
	fields, err := parseList(text)
	if err != nil || len(fields) < 2 || len(fields)%2 != 0 || fields[0] != "version" {
		return Event{}, fmt.Errorf("DDL event %.80q: %w", text, errMalformedList)
	}
	if fields[1] != eventVersion {
		return Event{}, &pg.UserError{
			What:  "the source's DDL log was written by a later Waybill",
			Cause: fmt.Sprintf("an event has version %.10q, and this program knows %s", fields[1], eventVersion),
			Next:  "upgrade Waybill",
		}
	}
	event := Event{text: text}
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
		e.doubt = value != ""
	case "rewritten":
		e.rewritten, err = parseOID(value)
	case "refreshed":
		e.refreshed, err = parseOID(value)
	case "objects":
		e.objects, err = parseEach(value, parseObject)
	case "dropped":
		e.dropped, err = parseEach(value, parseDropped)
	}
	return err
}

func parseOID(text string) (change.OID, error) {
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
