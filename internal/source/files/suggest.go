package files

import "strings"

// Suggest returns the cure for a field that is not one of known.
func Suggest(field string, known []string) string {
	if best := Nearest(field, known, 2); best != "" {
		return "write " + best
	}
	return "check its spelling and its place, where these can stand: " + strings.Join(known, ", ")
}

// Nearest returns the one of known that text is closest to, or "" if each is more than
// mostEdits away. Case does not count.
func Nearest(text string, known []string, mostEdits int) string {
	best, least := "", mostEdits+1
	for _, name := range known {
		if max(len(text)-len(name), len(name)-len(text)) >= least {
			continue
		}
		if edits := distance(strings.ToLower(text), strings.ToLower(name)); edits < least {
			best, least = name, edits
		}
	}
	return best
}

// distance is Levenshtein's, except that swapping two neighbours is one edit.
func distance(a, b string) int {
	older, last, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		older, last, row = last, row, older
		row[0] = i + 1
		for j := range len(b) {
			replaced := last[j]
			if a[i] != b[j] {
				replaced++
			}
			row[j+1] = min(replaced, row[j]+1, last[j+1]+1)
			if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], older[j-1]+1)
			}
		}
	}
	return row[len(b)]
}
