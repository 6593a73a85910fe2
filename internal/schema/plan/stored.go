package plan

// Row is the stored form of what a State knows of one object.
type Row struct {
	Key       string
	Wanted    []byte
	Applied   []byte // empty, but not nil, if it equals Wanted
	Problem   []byte
	NeedsRows bool
	Alarm     []byte
}

// Load takes in a stored row.
func (s *State) Load(row Row) (err error) {
	var o *object
	if row.Wanted != nil {
		if o, err = parseObject(string(row.Wanted)); err != nil {
			return err
		}
		s.wanted.put(o)
	}
	if len(row.Applied) > 0 {
		if o, err = parseObject(string(row.Applied)); err != nil {
			return err
		}
	}
	if row.Applied != nil && o != nil {
		s.applied.put(o)
	}
	if row.Problem != nil {
		k := parseKey(row.Key)
		s.problems[k], s.unsettled[k] = problem{string(row.Problem), row.NeedsRows, string(row.Alarm)}, true
	}
	return nil
}

// TakeUnsaved returns the rows that have changed since the last call.
func (s *State) TakeUnsaved() (rows []Row) {
	for k := range s.unsaved {
		row := Row{Key: k.String()}
		wanted, applied := s.wanted.get(k), s.applied.get(k)
		if wanted != nil {
			row.Wanted = wanted.encode()
		}
		switch {
		case applied == nil:
		case applied.equal(wanted):
			row.Applied = []byte{}
		default:
			row.Applied = applied.encode()
		}
		if p, ok := s.problems[k]; ok {
			row.Problem, row.NeedsRows, row.Alarm = []byte(p.text), p.needsRows, []byte(p.alarm)
		}
		rows = append(rows, row)
	}
	s.unsaved = map[key]bool{}
	return rows
}
