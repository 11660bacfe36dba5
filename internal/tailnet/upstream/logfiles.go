package upstream

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"tailscale.com/logpolicy"
	"tailscale.com/logtail"
)

// LogConfigFile is in tsnet's directory, even if it uploads no logs.
const LogConfigFile = "tailscaled.log.conf"

// LogFiles lie beside LogConfigFile.
var LogFiles = []string{"tailscaled.log1.txt", "tailscaled.log2.txt"}

// PrepareLogs fails if tsnet could not start in dir. It replaces those of tsnet's log files that
// cannot be used. They hold only a random name, and lines that wait to be uploaded.
func PrepareLogs(dir string) error {
	path := filepath.Join(dir, LogConfigFile)
	if config, err := logpolicy.ConfigFromFile(path); err != nil || config.Validate(logtail.CollectionNode) != nil {
		if err := logpolicy.NewConfig(logtail.CollectionNode).Save(path); err != nil {
			return err
		}
	}
	for _, name := range LogFiles {
		path := filepath.Join(dir, name)
		file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
		if errors.Is(err, fs.ErrPermission) && syscall.Unlink(path) == nil {
			file, err = os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
		}
		if err != nil {
			return err
		}
		if err := file.Close(); err != nil {
			return err
		}
	}
	return nil
}
