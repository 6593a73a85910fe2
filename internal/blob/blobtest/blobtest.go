// Package blobtest gives tests a real S3 service. A missing server fails the test.
//
// Invariant: the service listens on loopback only, and reports to nobody.
package blobtest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
)

const (
	accessKey = "waybill-test"
	secretKey = "waybill-test-secret"
	region    = "us-east-1"
	bucket    = "waybill"
)

// S3 starts SeaweedFS for the length of the test, points the AWS_* variables at
// it, and returns a location for blob.Open. The test cannot be parallel.
func S3(t testing.TB) string {
	t.Helper()
	address := start(t)
	for name, value := range map[string]string{
		"AWS_ENDPOINT_URL": "http://" + address, "AWS_ENDPOINT_URL_S3": "", "AWS_REGION": region,
		"AWS_ACCESS_KEY_ID": accessKey, "AWS_SECRET_ACCESS_KEY": secretKey, "AWS_SESSION_TOKEN": "",
	} {
		t.Setenv(name, value)
	}
	client, err := minio.New(address, &minio.Options{Creds: credentials.NewStaticV4(accessKey, secretKey, ""), Region: region, MaxRetries: 1})
	pgtest.Must(t, err)
	pgtest.Eventually(t, func() error { return probe(t.Context(), client) })
	return "s3://" + bucket + "/test"
}

// probe succeeds once the service can store data, which is later than it first answers.
func probe(ctx context.Context, client *minio.Client) error {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	exists, err := client.BucketExists(ctx, bucket)
	if err == nil && !exists {
		err = client.MakeBucket(ctx, bucket, minio.MakeBucketOptions{})
	}
	if err == nil {
		_, err = client.PutObject(ctx, bucket, "probe", strings.NewReader("probe"), 5, minio.PutObjectOptions{})
	}
	return err
}

func start(t testing.TB) (address string) {
	t.Helper()
	program, err := exec.LookPath("weed")
	if err != nil {
		program = "/opt/waybill-tools/bin/weed"
	}
	dir := t.TempDir()
	arguments := []string{"-logtostderr", "server", "-dir=" + dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
		"-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=32",
		"-volume.minFreeSpace=0", "-master.raftHashicorp", "-master.electionTimeout=500ms", "-master.heartbeatInterval=100ms",
		"-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"}
	for _, service := range []string{"master", "volume", "filer", "s3"} { // s3 last: its port is the address
		port, grpcPort := freePort(t), freePort(t)
		arguments = append(arguments, fmt.Sprintf("-%s.port=%d", service, port), fmt.Sprintf("-%s.port.grpc=%d", service, grpcPort))
		address = fmt.Sprintf("127.0.0.1:%d", port)
		socket := fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", service, grpcPort) // no flag moves it
		t.Cleanup(func() { os.Remove(socket) })
	}
	log, err := os.Create(filepath.Join(dir, "weed.log"))
	pgtest.Must(t, err)
	defer log.Close()
	cmd := exec.CommandContext(t.Context(), program, arguments...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	cmd.Env = []string{"HOME=" + dir, "AWS_ACCESS_KEY_ID=" + accessKey, "AWS_SECRET_ACCESS_KEY=" + secretKey, "AWS_EC2_METADATA_DISABLED=true"}
	if err := cmd.Start(); err != nil {
		t.Fatalf("SeaweedFS is not installed; run make test, which installs it: %v", err)
	}
	t.Cleanup(func() {
		_ = cmd.Wait() // killed as the test's context ended
		if text, err := os.ReadFile(log.Name()); t.Failed() && err == nil {
			t.Logf("SeaweedFS:\n%s", text[max(0, len(text)-2000):])
		}
	})
	return address
}

func freePort(t testing.TB) int {
	t.Helper()
	port, err := localpg.FreePort()
	pgtest.Must(t, err)
	return port
}
