package pg

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// A publication FOR ALL TABLES sends Waybill's tables too, and a built-in subscriber stops for good at the first row
// of a table that it lacks. PostgreSQL can exempt no logged table, so a job must not create any in such a database.

// WidePublication is a publication FOR ALL TABLES.
type WidePublication struct {
	Name string

	// Narrowing is SQL that makes it name the users' tables instead. It is one transaction, so consumers miss nothing.
	Narrowing string
}

const widePublicationsSQL = `
SELECT p.pubname, format('BEGIN; DROP PUBLICATION %1$I; CREATE PUBLICATION %1$I%2$s WITH (%3$s); COMMIT;', p.pubname,
  CASE WHEN current_setting('server_version_num')::int >= 150000
    THEN (SELECT ' FOR TABLES IN SCHEMA ' || string_agg(quote_ident(n.nspname), ', ' ORDER BY n.nspname)
      FROM pg_namespace n WHERE ` + UserSchemas + `)
    ELSE (SELECT ' FOR TABLE ' || string_agg(format('%I.%I', t.schemaname, t.tablename), ', ' ORDER BY t.schemaname, t.tablename)
      FROM pg_publication_tables t WHERE t.pubname = p.pubname AND t.schemaname <> 'waybill') END,
  concat_ws(', ',
    format('publish = %L', array_to_string(ARRAY[CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
      CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END], ', ')),
    CASE WHEN pubviaroot THEN 'publish_via_partition_root = true' END,
    CASE WHEN to_jsonb(p) ->> 'pubgencols' = 's' THEN 'publish_generated_columns = stored' END))
FROM pg_publication p WHERE p.puballtables ORDER BY 1`

// WidePublications lists a database's publications FOR ALL TABLES, but for those that are ignored.
func WidePublications(ctx context.Context, q Querier, ignored IgnoreList) (wide []WidePublication, err error) {
	var p WidePublication
	rows, _ := q.Query(ctx, widePublicationsSQL) // ForEachRow reports the error
	_, err = pgx.ForEachRow(rows, []any{&p.Name, &p.Narrowing}, func() error {
		if !ignored.Has(KindPublication, p.Name) {
			wide = append(wide, p)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("look for publications of all tables: %w", err)
	}
	return wide, nil
}

// Harm says what Waybill's tables would do.
func (p WidePublication) Harm() string {
	return fmt.Sprintf("publication %s is FOR ALL TABLES, so it sends Waybill's tables too, and they stop a subscriber that lacks them", Ident(p.Name))
}

// Cure says how to avoid the harm. where says where an ignore list is written.
func (p WidePublication) Cure(where string) string {
	return fmt.Sprintf("if its consumers do not mind, add %s %s; otherwise have a superuser narrow it, which they will not notice:\n%s",
		Ignore{KindPublication, p.Name}, where, p.Narrowing)
}

// RefuseWidePublications must precede a job's first tables in a database. ignored is the list of the database's site.
func RefuseWidePublications(ctx context.Context, q Querier, ignored IgnoreList) error {
	wide, err := WidePublications(ctx, q, ignored)
	if err != nil || len(wide) == 0 {
		return err
	}
	return &UserError{What: wide[0].Harm(), Next: wide[0].Cure("to the site's ignore list in the file")}
}
