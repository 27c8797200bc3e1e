package waits

// This file finds the processes that answer, in /proc. It goes by their descriptors, which only their own user can list, and
// which are right even if a process has another number in its container.

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/multipeer/multipeer/internal/errmsg"
)

// A socket is where a process answers.
type socket struct {
	pid  int
	name string
}

// findSockets returns the sockets of the given processes and their descendants, or of all, by ascending process.
func findSockets(roots []int) (found []socket, err error) {
	for _, pid := range roots {
		if _, err := os.ReadDir(procPath(pid, "fd")); os.IsNotExist(err) {
			return nil, errmsg.BadArgumentf("there is no process %d", pid)
		} else if err != nil {
			return nil, errmsg.BadArgumentf("process %d is not this user's: %w", pid, err)
		}
	}
	pids, err := processesUnder(roots)
	if err != nil {
		return nil, err
	}
	namespaces := map[string]map[string]string{}
	for _, pid := range pids { // one that cannot be read is another user's, or has just ended
		namespace, _ := os.Readlink(procPath(pid, "ns/net"))
		descriptors, _ := os.ReadDir(procPath(pid, "fd"))
		if len(descriptors) > 0 && namespaces[namespace] == nil {
			if table, err := os.ReadFile(procPath(pid, "net/unix")); err == nil {
				namespaces[namespace] = namesByTarget(string(table))
			}
		}
		for _, descriptor := range descriptors {
			target, _ := os.Readlink(procPath(pid, "fd/"+descriptor.Name()))
			name := namespaces[namespace][target]
			// A forked child has its parent's socket too.
			if name != "" && !slices.ContainsFunc(found, func(s socket) bool { return s.name == name }) {
				found = append(found, socket{pid, name})
			}
		}
	}
	return found, nil
}

func procPath(pid int, file string) string { return fmt.Sprintf("/proc/%d/%s", pid, file) }

// namesByTarget reads a table of Unix sockets. It returns the names of this package's, by what a descriptor's link says.
func namesByTarget(table string) map[string]string {
	const inodeColumn, nameColumn = 6, 7
	names := map[string]string{}
	for line := range strings.Lines(table) {
		if columns := strings.Fields(line); len(columns) > nameColumn && strings.HasPrefix(columns[nameColumn], socketPrefix) {
			names["socket:["+columns[inodeColumn]+"]"] = columns[nameColumn]
		}
	}
	return names
}

// processesUnder returns the given processes with their descendants, or all if none is given. They are ascending.
func processesUnder(roots []int) ([]int, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, fmt.Errorf("cannot list the processes: %w", err)
	}
	var all []int
	children := map[int][]int{}
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil {
			parent := parentOf(pid)
			all, children[parent] = append(all, pid), append(children[parent], pid)
		}
	}
	if len(roots) > 0 {
		all = slices.Clone(roots)
		for i := 0; i < len(all); i++ {
			all = append(all, children[all[i]]...)
			delete(children, all[i])
		}
	}
	slices.Sort(all)
	return all, nil
}

// parentOf returns 0 for a process that has ended.
func parentOf(pid int) (parent int) {
	stat, _ := os.ReadFile(procPath(pid, "stat"))
	var state string
	_, _ = fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &parent) // the name before them may hold anything
	return parent
}
