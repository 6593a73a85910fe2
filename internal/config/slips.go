package config

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
)

// A shell would have replaced these. $ in the middle of a word, as in a table's name or a password, is only text.
var (
	bareVariable = regexp.MustCompile(`(?:^|[\s/:@=,])\$([A-Za-z_]\w*)(?:$|[\s/:@?&,.-])`)
	pathVariable = regexp.MustCompile(`\$\{?([A-Z_][A-Z0-9_]+)|(?:^|/)\$[{(]?([A-Za-z_]\w*)|%([A-Za-z_]\w+)%[/\\]`)

	nearlyURL = regexp.MustCompile(`^(?:[A-Za-z][A-Za-z0-9+]+:|[sS]3;?//)`)
)

// refuseBareVariable catches $NAME, which would otherwise become a secret that anyone can guess.
func (v value) refuseBareVariable() {
	for _, match := range bareVariable.FindAllStringSubmatch(v.raw, -1) {
		name := match[1]
		_, isSet := os.LookupEnv(name)
		if !isSet && name != strings.ToUpper(name) && v.raw != "$"+name {
			continue
		}
		if !isSet {
			name = "NAME" // it may be a password after all
		}
		v.fail(fmt.Sprintf("%s holds $%s, which is not read as a variable", v.label(), name),
			"write ${"+name+"}; text that really looks like this can come from a variable too")
	}
}

// CheckPath refuses a local path that was surely meant as something else. A folder
// of that name would be created, and would take the only copy of some rows.
func CheckPath(path string) error {
	if match := pathVariable.FindStringSubmatch(path); match != nil {
		return fmt.Errorf("the variable %s in it was not replaced; write ${%[1]s} in the file, or give the full path", strings.Join(match[1:], ""))
	}
	switch {
	case strings.HasPrefix(path, "~"):
		return errors.New("the ~ in it was not replaced; give the full path")
	case nearlyURL.MatchString(path):
		return errors.New("it is neither a path nor a store's address; write s3://bucket/prefix, or start a folder's name with ./")
	}
	return nil
}

// CheckLocation is CheckPath for a place that may also be in S3.
func CheckLocation(location string) error {
	bucket, inS3 := strings.CutPrefix(location, "s3://")
	if _, isURL := urlScheme(location); isURL && !inS3 {
		return errors.New("this kind of address is not supported; name a directory, or s3://bucket/prefix")
	}
	if !inS3 {
		return CheckPath(location)
	}
	if bucket == "" || strings.HasPrefix(bucket, "/") {
		return errors.New("it names no bucket; write s3://bucket/prefix")
	}
	return CheckPath("/" + bucket)
}
