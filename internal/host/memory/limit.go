package memory

// Limit returns how much memory the control group or the machine allows, or 0 if neither says.
func Limit() int64 { return memoryLimit(0) }
