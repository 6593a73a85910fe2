package pg

import (
	"cmp"
	"fmt"
	"slices"
)

// Kind is a class of things that can differ between two databases.
type Kind string

// The kinds of object.
const (
	KindSchema       Kind = "schema"
	KindTable        Kind = "table"
	KindColumn       Kind = "column"
	KindView         Kind = "view"
	KindIndex        Kind = "index"
	KindConstraint   Kind = "constraint"
	KindTrigger      Kind = "trigger"
	KindRule         Kind = "rule"
	KindPolicy       Kind = "policy"
	KindStatistics   Kind = "statistics"
	KindSequence     Kind = "sequence"
	KindType         Kind = "type"
	KindFunction     Kind = "function"
	KindCollation    Kind = "collation" // "default" stands for the database's encoding and locale
	KindExtension    Kind = "extension"
	KindObject       Kind = "object" // an operator, a cast, a foreign server and the like
	KindLargeObject  Kind = "large-object"
	KindTablespace   Kind = "tablespace"
	KindPublication  Kind = "publication"
	KindSubscription Kind = "subscription"
	KindSlot         Kind = "slot"
	KindRole         Kind = "role"
	KindDatabase     Kind = "database"
	KindSetting      Kind = "setting"
	KindTopic        Kind = "topic"
	KindMap          Kind = "map" // a shard's copy of its site's
)

// The kinds that stand for one aspect of an object, and leave the rest of it followed.
const (
	KindOwner   Kind = "owner"
	KindGrant   Kind = "grant"
	KindComment Kind = "comment"
	KindLabel   Kind = "security-label"
	KindOption  Kind = "option" // of a table or a column, apart from what its rows depend on

	KindGrantor  Kind = "grantor"  // who made an object's grants
	KindContents Kind = "contents" // the rows of a materialized view
)

// ignorable leaves out columns, as rows cannot be carried without them.
var ignorable = []Kind{
	KindSchema, KindTable, KindView, KindIndex, KindConstraint, KindTrigger, KindRule, KindPolicy, KindStatistics,
	KindSequence, KindType, KindFunction, KindCollation, KindExtension, KindObject, KindLargeObject, KindTablespace,
	KindPublication, KindSubscription, KindSlot, KindRole, KindDatabase, KindSetting, KindTopic,
	KindOwner, KindGrant, KindComment, KindLabel, KindOption, KindGrantor, KindContents,
}

// Finding is a difference between two databases in something other than rows.
type Finding struct {
	Kind   Kind   `json:"kind"`
	Name   string `json:"name"` // for a column, its table's
	Shard  string `json:"shard"`
	Detail string `json:"detail"`          // such as "is missing"
	Fix    string `json:"fix,omitempty"`   // what to run, where Waybill cannot mend it
	Ignore Ignore `json:"ignore,omitzero"` // the entry that would overlook it, if any can
}

// NewFinding returns a finding that an entry of its own kind and name would overlook.
func NewFinding(kind Kind, name, shard, detail string) Finding {
	return Finding{Kind: kind, Name: name, Shard: shard, Detail: detail, Ignore: Ignore{kind, name}}
}

// What says what differs, without the advice.
func (f Finding) What() string {
	kind := f.Kind
	if kind == KindColumn {
		kind = KindTable // Detail names the column
	}
	return fmt.Sprintf("%s %s on %s: %s", kind, f.Name, f.Shard, f.Detail)
}

func (f Finding) String() string {
	text := f.What()
	if f.Fix != "" {
		text += "; to mend it, run " + f.Fix
	}
	if f.Ignore.Kind != "" {
		text += f.Ignore.Hint()
	}
	return text
}

// SortFindings orders findings by name, and keeps one of each that is repeated.
func SortFindings(findings []Finding) []Finding {
	slices.SortFunc(findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Shard, b.Shard),
			cmp.Compare(a.Detail, b.Detail))
	})
	return slices.Compact(findings)
}
