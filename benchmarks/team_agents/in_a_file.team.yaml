start: work
states:
  work:
    each: params.items
    agent: echo
    prompt: "Item {{ item }} of {{ params.items | length }}"
    next: done
  done: {end: "{{ work | join(',') }}"}
