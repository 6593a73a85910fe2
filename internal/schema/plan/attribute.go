package plan

import (
	"strings"

	"waybill/internal/pg"
)

// attribute names one property of an object. The values are stored, and are
// those that the catalog queries write, apart from attrKept.
type attribute string

const (
	attrAccessMethod         attribute = "access_method"
	attrAdded                attribute = "added"
	attrArguments            attribute = "arguments"
	attrAttachedTo           attribute = "attached_to"
	attrBody                 attribute = "body"
	attrBound                attribute = "bound"
	attrByHand               attribute = "by_hand"
	attrClass                attribute = "class"
	attrClone                attribute = "clone"
	attrClustered            attribute = "clustered"
	attrCollation            attribute = "collation"
	attrComment              attribute = "comment"
	attrCompression          attribute = "compression"
	attrConstraint           attribute = "constraint"
	attrConstraintComment    attribute = "constraint_comment"
	attrConstraintDefinition attribute = "constraint_definition"
	attrContents             attribute = "contents"
	attrDefault              attribute = "default"
	attrDefinition           attribute = "definition"
	attrDisabled             attribute = "disabled"
	attrEnabled              attribute = "enabled"
	attrFilenode             attribute = "filenode"
	attrFixedBody            attribute = "fixed_body"
	attrForceRowSecurity     attribute = "force_row_security"
	attrFromExtension        attribute = "from_extension"
	attrGenerated            attribute = "generated"
	attrGeneration           attribute = "generation"
	attrGrantors             attribute = "grantors"
	attrIdentifies           attribute = "identifies"
	attrInherited            attribute = "inherited"
	attrInherits             attribute = "inherits"
	attrIsIdentity           attribute = "is_identity"
	attrJoined               attribute = "joined"
	attrKept                 attribute = "kept"
	attrMeant                attribute = "meant"
	attrMissing              attribute = "missing"
	attrNeeds                attribute = "needs"
	attrNoInherit            attribute = "no_inherit"
	attrNotNull              attribute = "not_null"
	attrOfType               attribute = "of_type"
	attrOptions              attribute = "options"
	attrOrder                attribute = "order"
	attrOwnedBy              attribute = "owned_by"
	attrOwner                attribute = "owner"
	attrParameters           attribute = "parameters"
	attrPartitionKey         attribute = "partition_key"
	attrPartitionOf          attribute = "partition_of"
	attrQualifier            attribute = "qualifier"
	attrRelease              attribute = "release"
	attrReplicaIdentity      attribute = "replica_identity"
	attrRevoked              attribute = "revoked"
	attrRole                 attribute = "role"
	attrRowSecurity          attribute = "row_security"
	attrSchema               attribute = "schema"
	attrShape                attribute = "shape"
	attrShortName            attribute = "short_name"
	attrStandsFor            attribute = "stands_for"
	attrStatement            attribute = "statement"
	attrStatistics           attribute = "statistics"
	attrStorage              attribute = "storage"
	attrSubject              attribute = "subject"
	attrType                 attribute = "type"
	attrUndo                 attribute = "undo"
	attrUnique               attribute = "unique"
	attrUnlogged             attribute = "unlogged"
	attrUsedBy               attribute = "used_by"
	attrUses                 attribute = "uses"
	attrValid                attribute = "valid"
	attrValue                attribute = "value"
	attrVaries               attribute = "varies"
	attrVersion              attribute = "version"
	attrVirtual              attribute = "virtual"
)

const grantPrefix = "grant "

// grantTo is the attribute that lists a role's privileges, with commas between them and a star for the grant option.
func grantTo(role string) attribute { return attribute(grantPrefix + role) }

func (a attribute) grantee() (role string, ok bool) { return strings.CutPrefix(string(a), grantPrefix) }

// movesRows reports an attribute that says in which other tables a table's rows show.
func (a attribute) movesRows() bool { return a == attrPartitionOf || a == attrInherits }

// action words a change of the attribute, up to the object's name.
func (a attribute) action() string {
	if role, ok := a.grantee(); ok {
		return "set the privileges of " + pg.Ident(role) + " on"
	}
	return "set the " + a.words() + " of"
}

func (a attribute) words() string {
	return strings.ReplaceAll(strings.TrimPrefix(string(a), partPrefix), "_", " ")
}
