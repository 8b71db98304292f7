"""Host-side drivers: float64, chunked, and on every core.

`study` is the files of that name, run by `chunks` on `devices`. Each workflow on a log has a
package, to be read from its `driver`: `evaluate`, and `improve` and `plan`, which build on it.
"""
