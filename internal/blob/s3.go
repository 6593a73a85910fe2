package blob

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// partBytes bounds the memory of an upload of unknown size, and with S3's
// 10,000 parts allows such an object 156 GiB.
const partBytes = 16 << 20

type s3Store struct {
	client *minio.Client
	bucket string
	prefix string // empty, or ending in a slash
}

func openS3(address string) (Store, error) {
	bucket, prefix, _ := strings.Cut(address, "/")
	if strings.Contains(address, "@") {
		return nil, errors.New("an s3:// location takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	if err := s3utils.CheckValidBucketName(bucket); err != nil {
		return nil, fmt.Errorf("s3://%s: %w", address, err)
	}
	if prefix = strings.Trim(prefix, "/"); prefix != "" {
		prefix += "/"
	}
	if err := checkPrefix(prefix); err != nil {
		return nil, fmt.Errorf("s3://%s: %w", address, err)
	}
	client, err := newClient()
	return &s3Store{client: client, bucket: bucket, prefix: prefix}, err
}

// newClient takes credentials from the environment and the shared credentials
// file. It never asks an instance metadata service.
func newClient() (*minio.Client, error) {
	endpoint, err := url.Parse(cmp.Or(os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), "https://s3.amazonaws.com"))
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" {
		return nil, errors.New("AWS_ENDPOINT_URL is not an address; write it as https://host:port")
	}
	transport, err := minio.DefaultTransport(endpoint.Scheme == "https")
	if err != nil {
		return nil, err
	}
	return minio.New(endpoint.Host, &minio.Options{
		Transport:  watchedTransport{transport},
		Creds:      credentials.NewChainCredentials([]credentials.Provider{&credentials.EnvAWS{}, &credentials.FileAWSCredentials{}}),
		Secure:     endpoint.Scheme == "https",
		Region:     cmp.Or(os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION")),
		MaxRetries: 4,
	})
}

func (s *s3Store) failure(verb, key string, err error) error {
	if err == nil {
		return nil
	}
	if minio.ToErrorResponse(err).Code == "InvalidObjectState" {
		err = ErrArchived
	}
	return fmt.Errorf("%s s3://%s/%s%s: %w", verb, s.bucket, s.prefix, key, err)
}

func (s *s3Store) Put(ctx context.Context, key string, r io.Reader, size int64) error {
	if err := checkKey(key); err != nil {
		return err
	}
	_, err := s.client.PutObject(ctx, s.bucket, s.prefix+key, r, size, minio.PutObjectOptions{PartSize: partBytes, SendContentMd5: true})
	return s.failure("write", key, err)
}

func (s *s3Store) Open(ctx context.Context, key string) (Object, error) {
	if err := checkKey(key); err != nil {
		return nil, err
	}
	info, err := s.client.StatObject(ctx, s.bucket, s.prefix+key, minio.StatObjectOptions{})
	if code := minio.ToErrorResponse(err).Code; code == minio.NoSuchKey || code == minio.AccessDenied {
		err = s.absence(ctx, key, err)
	}
	if err != nil {
		return nil, s.failure("open", key, err)
	}
	return &s3Object{size: info.Size, get: func(from, to int64) (io.ReadCloser, error) {
		var options minio.GetObjectOptions
		if err := errors.Join(options.SetRange(from, to-1), options.SetMatchETag(info.ETag)); err != nil {
			return nil, err
		}
		body, _, _, err := minio.Core{Client: s.client}.GetObject(ctx, s.bucket, s.prefix+key, options)
		return body, s.failure("read", key, err)
	}}, nil
}

// absence looks into a HEAD that failed. Its bare 404 may be for the bucket, and a role that may list
// only a prefix gets 403 for a missing object. A listing tells, and needs no right beyond that prefix.
func (s *s3Store) absence(ctx context.Context, key string, headErr error) error {
	options := minio.ListObjectsOptions{Prefix: s.prefix + key, Recursive: true, MaxKeys: 1}
	for first := range s.client.ListObjectsIter(ctx, s.bucket, options) {
		switch {
		case first.Err != nil:
			return first.Err
		case first.Key == s.prefix+key && minio.ToErrorResponse(headErr).Code == minio.AccessDenied:
			return headErr
		}
		break
	}
	return cmp.Or(ctx.Err(), ErrNotFound) // a cancelled listing just ends
}

func (s *s3Store) List(ctx context.Context, prefix string) ([]Info, error) {
	if err := checkPrefix(prefix); err != nil {
		return nil, err
	}
	var found []Info
	for object := range s.client.ListObjectsIter(ctx, s.bucket, minio.ListObjectsOptions{Prefix: s.prefix + prefix, Recursive: true}) {
		if object.Err != nil {
			return nil, s.failure("list", prefix, object.Err)
		}
		if !strings.HasSuffix(object.Key, "/") {
			found = append(found, Info{Key: strings.TrimPrefix(object.Key, s.prefix), Size: object.Size, Modified: object.LastModified})
		}
	}
	slices.SortFunc(found, func(a, b Info) int { return strings.Compare(a.Key, b.Key) })
	return found, ctx.Err() // a cancelled listing just ends
}

func (s *s3Store) Delete(ctx context.Context, key string) error {
	if err := checkKey(key); err != nil {
		return err
	}
	return s.failure("delete", key, s.client.RemoveObject(ctx, s.bucket, s.prefix+key, minio.RemoveObjectOptions{}))
}

// s3Object makes one ranged request for each read, of the version that was opened.
type s3Object struct {
	size int64
	get  func(from, to int64) (io.ReadCloser, error)
}

func (o *s3Object) Size() int64  { return o.size }
func (o *s3Object) Close() error { return nil }

func (o *s3Object) ReadAt(p []byte, offset int64) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if offset >= o.size {
		return 0, io.EOF
	}
	end := min(offset+int64(len(p)), o.size)
	body, err := o.get(offset, end)
	if err != nil {
		return 0, err
	}
	n, err := io.ReadFull(body, p[:end-offset])
	if err = errors.Join(err, body.Close()); err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}
