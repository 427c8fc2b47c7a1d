# Any file may be a base of a spec, and a deleted spec leaves an orphan, so the hooks
# that render look at everything. `args` says where the specs and the scripts lie.
- id: specgen-check
  name: specgen render --check
  description: Fail when a script is stale, has unrecorded edits or conflict markers, or is missing or orphaned.
  entry: specgen render --check
  args: [specs, -o, generated]
  language: python
  pass_filenames: false
  always_run: true

- id: specgen-render
  name: specgen render
  description: Render the specs again. Recorded hand edits are kept, and others are never overwritten.
  entry: specgen render
  args: [specs, -o, generated]
  language: python
  pass_filenames: false
  always_run: true
