// Command route shows an application, in a module of its own, that writes to a sharded site.
// EAST_1_URL and EAST_2_URL name the shards.
//
// The site has the placement
//
//	readings:
//	  tables: [public.readings]
//	  range: [k1 asc, k2 desc]
//	  starts: {e1: min, e2: [100, 50]}
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"waybill/route"
)

func main() {
	ctx := context.Background()
	shards := map[string]route.DB{}
	for name, url := range map[string]string{"e1": os.Getenv("EAST_1_URL"), "e2": os.Getenv("EAST_2_URL")} {
		pool, err := pgxpool.New(ctx, url)
		if err != nil {
			log.Fatal(err)
		}
		defer pool.Close()
		shards[name] = pool
	}
	router, err := route.Open(ctx, shards)
	if err != nil {
		log.Fatal(err)
	}

	for _, key := range []route.Key{{100, 51}, {100, 7}} {
		// If the key's range is moving, Do waits for its new owner and runs this there.
		err := router.Do(ctx, "readings", key, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO readings (k1, k2) VALUES ($1, $2)", key...)
			return err
		})
		if err != nil {
			log.Fatal(err)
		}
		shard, err := router.ShardFor("readings", key)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(key, "is on", shard)
	}
}
